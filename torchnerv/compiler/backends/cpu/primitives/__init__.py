"""What CPU kernels are made of. Importing any module here loads Numba.

- `target`: vector width and tile shape of the host
- `view`, `memory`: arrays as a kernel sees them, and their allocation
- `vector`, `activations`, `functions`: SIMD values and arithmetic on them
- `tile`, `matmul`: matrix products
- `job`, `kernel`: passing tensors to a kernel, compiling it and caching it
- `cache_files`, `numba_cache`: the cache's checked files, and Numba's use of them
- `routine`: code that is compiled once for many kernels
- `machine_code`: compiling and caching a kernel that is generated as LLVM IR, without Numba
- `subnormals`: flushing those to zero
- `teams`, `threads`, `sync`: sharing rows out, running on torch's threads, and barriers
"""
