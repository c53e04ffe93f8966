"""The backend for the CPU. Importing any module here loads Numba.

- `layout`: where a kernel finds its arguments and its scratch memory
- `render`: a schedule as Python source, which writes the kernel's LLVM IR when it is run
- `counters`, `vectors`, `single`, `frames`, `lanes`, `products`, `dots`: what that source calls
- `routines`: the matrix products, which Numba compiles once for all kernels
- `plan`: how a call's rows are shared out among threads
- `pauses`: how a long kernel lets Python handle signals
- `kernel`: compiling and launching
"""
