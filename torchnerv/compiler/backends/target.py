"""Which backend a call's kernels are for, and on which device."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat import products_may_use_tf32
from torchnerv.compiler.backends import Kernel
from torchnerv.compiler.backends.triton import chip as chips
from torchnerv.compiler.ir.values import DTYPES, HALVES
from torchnerv.compiler.passes.schedule import Schedule
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.utils.transfer import to_device


class Target(NamedTuple):
    """All that a loop's kernels depend on, besides that loop.

    Attributes:
        chip: That of the Triton backend, or None for the CPU's own.
        keeps_subnormals: Whether the call's numbers could tell those from zero.
    """

    device: torch.device
    chip: chips.Chip | None = None
    keeps_subnormals: bool = False

    @property
    def dtypes(self) -> Collection[torch.dtype]:
        return DTYPES | HALVES if self.chip else DTYPES

    def kernel(self, schedule: Schedule) -> Kernel:
        if self.chip:
            from torchnerv.compiler.backends.triton.kernel import TritonKernel

            return TritonKernel(schedule, self.chip, self.device)
        from torchnerv.compiler.backends.cpu.kernel import CpuKernel

        return CpuKernel(schedule)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.chip:
            return torch.empty(shape, dtype=dtype, device=self.device)
        from torchnerv.compiler.backends.cpu.primitives import memory

        return memory.empty(tuple(shape), dtype)

    def lengths(self, lengths: Tensor | None, steps: int) -> Any:
        """Return a call's lengths as an `Extent` has them, without a wait."""
        if lengths is None or (
            lengths.is_cpu and min(ends := lengths.tolist(), default=steps) >= steps
        ):
            return None
        return to_device(lengths, self.device).contiguous() if self.chip else tuple(ends)


CPU = Target(torch.device("cpu"))


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), CPU.device)


def has_kernels(device: torch.device) -> bool:
    """Whether `"auto"` has a backend for a device."""
    return device.type == "cpu" or chips.is_default_on(device)


def on_triton(device: torch.device, tf32: bool) -> Target:
    return Target(device, chips.limits(device)._replace(tf32=tf32))


def target_of(backend: str, device: torch.device) -> Target:
    """Return the target for a call on a device, or raise `Unsupported` if it has none."""
    if backend != "triton" and device.type == "cpu":
        return CPU
    if backend != "triton" and device.type != "cuda" and not has_kernels(device):
        raise Unsupported(f"has no kernels for its device, since a tensor is on {device}")
    if reason := chips.unsupported_reason(device):
        raise Unsupported(f"cannot run in Triton: {reason}")
    return on_triton(device, products_may_use_tf32())
