"""The backend for the CPU, which writes LLVM IR on the `primitives`.

- `memory_map`: where a kernel finds its arguments and its scratch memory
- `render`, `nest_source`: a schedule as Python source, which writes the kernel's LLVM IR when run
- `elementwise`, `frames`, `products`, `dots`, `contractions`, `sorting`: what that source calls
- `bands`, `lanes`, `registers`: other `frames`, for loops without products, and for narrow ones
- `staging`: a narrow loop's sequences, transposed for a chunk of steps
- `routines`: the matrix products, which are compiled once for all kernels
- `plan`: how a call's rows are shared out among threads
- `pauses`: how a long kernel lets Python handle signals
- `jobs`: the words that a launch passes
- `kernel`: compiling and launching
"""
