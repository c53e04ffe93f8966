"""What the CPU backend supports. Its code generator is imported with the first kernel."""

from collections.abc import Callable, Sequence
from functools import cached_property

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

    @cached_property
    def _empty(self) -> Callable[[Sequence[int], torch.dtype], Tensor]:
        from torchnerv.compiler.backends.cpu.primitives import memory

        return memory.empty

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._empty(shape, dtype)


CPU = CpuBackend(torch.device("cpu"))
