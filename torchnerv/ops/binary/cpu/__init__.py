"""The packed convolution's CPU kernels. Importing a module here loads LLVM.

- `job`: the arguments that all kernels take, and how threads share the work
- `lookup`: the kernel for any processor
- `permuting`: the kernels for float32 on AVX-512
- `counting`: the kernel for binary input, with `signs` to pack it and `counters` to count bits
- `launch`: choosing a kernel, and running it
"""
