"""Moves the rows of a step's tensor to the front, where a kernel has them, and back."""

from typing import NamedTuple

from torch import Tensor

from torchnerv.compiler.frontend.lowering.rows import Batch
from torchnerv.compiler.ir.values import Shape


class TensorRows(NamedTuple):
    """The shape of a tensor that enters or leaves a step, and where it has its rows."""

    shape: Shape
    batch: Batch | None

    def _has_rows_first(self, rows: int) -> bool:
        return self.shape[:1] == (rows,) and (self.batch.axis == 0 if self.batch else rows == 1)

    def kernel_shape(self, rows: int) -> Shape:
        """Return its shape with the rows on an axis of their own, in front."""
        if self._has_rows_first(rows):
            return self.shape
        if self.batch is None:
            return rows, *self.shape
        axis, inner, _ = self.batch
        outer = self.shape[axis] // (rows * inner)
        return rows, *self.shape[:axis], outer, inner, *self.shape[axis + 1 :]

    def enter(self, tensor: Tensor, rows: int, leading: int) -> Tensor:
        """Give an argument of the step the `kernel_shape`, after its `leading` axes."""
        if self._has_rows_first(rows):
            return tensor
        if self.batch:
            return self.batch.rows_first(tensor, leading)
        return tensor.unsqueeze(leading).expand(*tensor.shape[:leading], rows, *self.shape)

    def leave(self, tensor: Tensor, rows: int, leading: int) -> Tensor:
        """Give a result of the kernel its own shape, after its `leading` axes."""
        if self._has_rows_first(rows):
            return tensor
        if self.batch is None:
            return tensor.select(leading, 0) if rows == 1 else tensor.select(leading, 0).clone()
        moved = tensor.movedim(leading, leading + self.batch.axis + 1)
        return moved.reshape(*tensor.shape[:leading], *self.shape)
