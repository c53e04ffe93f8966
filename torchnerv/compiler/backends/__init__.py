"""The interface between the runtime and the code generators.

A `Backend` says what it supports, and makes a `Kernel` of a schedule. That kernel has the emitted
source, plans a call and launches it. To add a backend, subclass both in a folder of its own, and
name it in `registry.BACKENDS`. The reference for all of them is `ir.interpreter`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchnerv.compiler.ir.loop import Arguments, Extent
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.values import DTYPES


class Kernel(ABC):
    """The code for one pass of a loop. It depends on neither the batch nor the length.

    Attributes:
        source: What a person may read of that code.
        tape_bytes: What the tape has for each frame, unless vectors go across the rows. A layer
            sets so much aside itself, in any dtype, and does not call `new_tape`.
    """

    schedule: Schedule
    source: str
    tape_bytes: int

    def describe(self) -> str:
        """Return how the loop runs, in words that `explain` puts after its steps and rows."""
        return "in one kernel"

    @abstractmethod
    def plan(self, extent: Extent, threads: int | None = None) -> Any:
        """Return how a call's work is divided.

        The backward kernel is given the plan of the forward kernel.

        Args:
            threads: The most that may run, which by default is torch's number.
        """

    @abstractmethod
    def new_tape(self, plan: Any) -> Tensor:
        """Return the memory in which the forward pass keeps values for the backward pass."""

    @abstractmethod
    def __call__(
        self, plan: Any, tensors: Arguments, numbers: Mapping[int, float], tape: Tensor | None
    ) -> None:
        """Run the loop, compiling it if need be.

        The steps run from the last to the first if either `Extent.reverse` or `Schedule.backward`
        is set, but not both. A row's padding is skipped: its results hold zeros there already.

        Args:
            tensors: What is read and what is written, as `ir.loop.ROLES` describes them. There may
                be more than the loop uses.
            numbers: The value of each `number` leaf, by its `attr`.
            tape: Where the forward pass writes the leaves of `Schedule.tape`, in a layout of the
                backend's own, and the backward pass reads them. None if no gradient is wanted.
        """


class Backend(ABC):
    """A code generator, with the device and the settings that its kernels are for.

    Kernels are kept by the identity of their backend. So `on` returns the same object for as long
    as the same kernels would serve.
    """

    device_type: ClassVar[str | None] = None
    """The kind of device whose calls it takes without being named."""

    dtypes: frozenset[torch.dtype] = frozenset(DTYPES)
    """Those that a step's values may have."""

    missing_ops: frozenset[str] = frozenset()
    """The operations of the lowered form that it cannot render. A cycle with one is stepped."""

    supports_autocast = False
    """Whether it takes a step that runs under autocast."""

    flushes_subnormals = False
    """Whether it honours `Schedule.flushes`."""

    vectorizes_across_rows = False
    """Whether it honours `Schedule.narrow`."""

    replays = False
    """Whether it honours `Schedule.replay`."""

    plans_by_threads = False
    """Whether a plan, and so the order of the tape, depends on torch's number of threads."""

    is_launch_bound = False
    """Whether launching an operation on the device takes longer than a step's arithmetic."""

    scatters_atomically = False
    """Whether sums by an index are atomic additions, whose order differs from run to run."""

    rounds_products = False
    """Whether products of float32 may round their factors, as TF32 does."""

    needs_self_check = False
    """Whether `"auto"` compares each kernel with the interpreter before it relies on it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    @abstractmethod
    def on(cls, device: torch.device) -> "Backend":
        """Return the backend for a call on a device, or raise `Unsupported` with the cause."""

    @classmethod
    def is_default_on(cls, device: torch.device) -> bool:
        """Whether `"auto"` considers it for a call on a device."""
        return device.type == cls.device_type

    @abstractmethod
    def kernel(self, schedule: Schedule) -> Kernel:
        """Return the kernel for a schedule. It should put off compiling until its first call."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory for a kernel's results."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def row_lengths(self, lengths: Tensor) -> tuple[int, ...] | Tensor:
        """Return the lengths of a call's rows in the form that its kernels take."""
        return tuple(lengths.tolist())

    def extent(self, steps: int, batch: int, lengths: Tensor | None, reverse: bool) -> Extent:
        """Return a call's frames. Lengths that leave no padding are dropped, if that is free."""
        if lengths is None or (lengths.is_cpu and min(lengths.tolist(), default=steps) >= steps):
            return Extent(steps, batch, None, reverse)
        return Extent(steps, batch, self.row_lengths(lengths), reverse)
