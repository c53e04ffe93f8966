"""The backend for NVIDIA's GPUs. No kernel has a barrier between programs, so none can hang.

- `backend`: what it supports
- `chip`: whether a device can run it, and that device's limits
- `strategy`: whether one kernel takes all steps, or products and kernels take turns
- `layout`: a kernel's arguments, and where each value lies in memory
- `render`: a kernel's source, for which it has `lines`, `tiles`, `expressions` and `memory`
- `functions`: what that source calls
- `code`, `stages`: compiling and launching that source, and which kernels a strategy has
- `cubin`: the registers and the stack that the machine code takes
- `buffers`: a call's memory, and the products that torch does on it
- `kernel`: one pass of a loop
- `replay`, `capture`: the steps of a wide loop as a CUDA graph, and how that is captured

Only `functions` imports Triton.
"""
