"""What the Triton backend supports. Its code generator is imported with the first kernel."""

from functools import cache

import torch
from torch import Tensor

from torchnerv._compat.modes import products_may_use_tf32
from torchnerv.compiler.backends import Backend, Kernel
from torchnerv.compiler.backends.triton import chip as chips
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.values import DTYPES, HALVES
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.utils.transfer import to_device


class TritonBackend(Backend):
    """Triton's kernels for one chip, which take turns with torch's products."""

    device_type = "cuda"
    dtypes = frozenset(DTYPES | HALVES)
    missing_ops = frozenset({"argsort", "scramble"})
    supports_autocast = True
    is_launch_bound = True
    scatters_atomically = True
    needs_self_check = True

    def __init__(self, device: torch.device, chip: chips.Chip) -> None:
        super().__init__(device)
        self.chip, self.rounds_products = chip, chip.tf32

    @classmethod
    def on(cls, device: torch.device) -> Backend:
        if reason := chips.unsupported_reason(device):
            raise Unsupported(f"cannot run in Triton: {reason}")
        return on_triton(device)

    @classmethod
    def is_default_on(cls, device: torch.device) -> bool:
        return chips.is_default_on(device)

    def kernel(self, schedule: Schedule) -> Kernel:
        from torchnerv.compiler.backends.triton.kernel import TritonKernel

        return TritonKernel(schedule, self.chip, self.device)

    def row_lengths(self, lengths: Tensor) -> Tensor:
        return to_device(lengths, self.device).contiguous()


_shared = cache(TritonBackend)


def on_triton(device: torch.device) -> Backend:
    """Return the backend for a device that is known to run it, with torch's setting of TF32."""
    return _shared(device, chips.limits(device)._replace(tf32=products_may_use_tf32()))
