"""What the CPU backend supports. Its code generator is imported with the first kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnerv.compiler.backends import Backend, Kernel
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.unsupported import Unsupported


class CpuBackend(Backend):
    """Machine code for this processor, which runs on torch's threads."""

    device_type = "cpu"
    flushes_subnormals = True
    vectorizes_across_rows = True
    plans_by_threads = True
    replays = True

    @classmethod
    def on(cls, device: torch.device) -> Backend:
        if device.type != "cpu":
            raise Unsupported(f"cannot run on the CPU, since a tensor is on {device}")
        return CPU

    def kernel(self, schedule: Schedule) -> Kernel:
        from torchnerv.compiler.backends.cpu.kernel import CpuKernel

        return CpuKernel(schedule)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        from torchnerv.compiler.backends.cpu.primitives import memory

        return memory.empty(tuple(shape), dtype)


CPU = CpuBackend(torch.device("cpu"))
