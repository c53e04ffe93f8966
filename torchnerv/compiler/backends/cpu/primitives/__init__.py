"""What CPU kernels are made of.

Writing LLVM IR:

- `scalars`, `vectors`, `views`: integers and loops, SIMD values, and arrays
- `functions`, `matmul`: elementary functions, and matrix products
- `sorting_network`, `introsort`: sorting with no ties, and with those of torch
- `routine`: functions that are compiled once for all kernels
- `sync`, `subnormals`: barriers, and flushing subnormal numbers to zero

Compiling and running it:

- `target`: the processor, with its vector width and tile shape
- `machine_code`, `cache_files`: compiling, loading and keeping machine code
- `memory`, `threads`: allocation, and running on torch's threads
"""
