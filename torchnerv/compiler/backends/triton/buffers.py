"""The memory of one call of a pass, and the products that torch does on it."""

import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import for_each
from torchnerv.compiler.backends.triton.code import Code
from torchnerv.compiler.backends.triton.layout import BufferMap, number_name, stride_names
from torchnerv.compiler.ir.loop import Arguments, Extent
from torchnerv.compiler.ir.schedule import Access, OuterProduct, Product
from torchnerv.compiler.ir.values import Block, Shape, Value

_MOST_ROWS = 2048  # that the programs of a kernel outside the loop take at a time


def groups_of(extent: Extent) -> int:
    """Return in how many groups the steps run side by side, where none depends on another."""
    return max(1, min(extent.steps, _MOST_ROWS // extent.batch))


def grid_of(code: Code, batch: int, groups: int = 1) -> tuple[int, int]:
    return -(-batch // code.source.rows) * code.source.parts, groups


def scratch_for(code: Code, grid: tuple[int, int], device: torch.device) -> Tensor:
    size = grid[0] * grid[1] * code.source.rows * code.source.scratch_bytes
    return torch.empty(max(1, size), dtype=torch.uint8, device=device)


def new_buffer(layout: BufferMap, name: str, rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows, max(1, layout.rows[name].width), dtype=torch.uint8, device=device)


def _bits(number: float, dtype: torch.dtype) -> int:
    return (
        struct.unpack("q", struct.pack("d", number))[0] if dtype.is_floating_point else int(number)
    )


def arguments_of(
    layout: BufferMap,
    extent: Extent,
    device: torch.device,
    tensors: Arguments,
    numbers: Mapping[int, float],
    tape: Tensor | None,
) -> dict[str, Any]:
    """Return the value of each of the layout's parameters but `scratch`."""
    steps, batch, lengths, _ = extent
    found: dict[str, Any] = {"steps": steps, "batch": batch, "ragged": int(lengths is not None)}
    found["lengths"] = (
        torch.empty(1, dtype=torch.long, device=device) if lengths is None else lengths
    )
    found |= {number_name(n): _bits(numbers[n.attr], n.dtype) for n in layout.numbers}
    found["chunk"] = new_buffer(layout, "chunk", steps * batch, device)
    found["shared"] = new_buffer(layout, "shared", batch, device)
    found["tape"] = found["shared"]
    if width := layout.rows["tape"].width:
        assert tape is not None
        found["tape"] = tape.view(torch.uint8)[: steps * batch * width].view(-1, width)
    for name, target in layout.sums.items():
        groups = groups_of(extent) if name in layout.sums_by_group else 1
        rows = groups * batch if name == target.name else 1
        found[name] = torch.empty(rows, target.size, dtype=target.dtype, device=device)
    for_each("zero_", [found[name] for name in layout.sums])
    for leaf in layout.tensors:
        found[leaf.name] = tensor = tensors[leaf]
        found |= zip(stride_names(leaf), tensor.stride(), strict=False)
    return found


def collect_sums(layout: BufferMap, arguments: Mapping[str, Any], tensors: Arguments) -> None:
    """Add the kernels' sums to the gradients. One launch must not add to a gradient twice."""
    for is_scattered in (False, True):
        gradients, totals = [], []
        for name, target in layout.sums.items():
            if is_scattered == (name != target.name):
                by_row = target.op == "weight_grad" and len(arguments[name]) > 1
                total = arguments[name].sum(0) if by_row else arguments[name]
                gradients.append(tensors[target])
                totals.append(total.view(gradients[-1].shape))
        for_each("add_", gradients, totals)


def _view(layout: BufferMap, buffers: Mapping[str, Any], access: Access, shape: Shape) -> Tensor:
    """Return an array of all frames or rows, as `[heads, frames, rows of a frame, features]`."""
    array, offset, strides = access
    buffer = buffers[layout.buffer(array)].view(array.dtype)
    start = buffer.storage_offset() + layout.offset(array) // array.dtype.itemsize + offset
    (heads, *rest), (by_head, *others) = (1, *shape)[-3:], (0, *strides)[-3:]
    return buffer.as_strided(
        (heads, len(buffer), *rest), (by_head, buffer.stride(0), *others), start
    )


def _block(tensor: Tensor, leaf: Value, block: Block) -> Tensor:
    rows, columns, transposed = block
    own = tensor.view(-1, *leaf.shape[-2:])[:, rows.start : rows.stop, columns.start : columns.stop]
    return own.mT if transposed else own


def multiply(
    layout: BufferMap, buffers: Mapping[str, Any], tensors: Arguments, product: Product
) -> None:
    _, result, operand, weight, block = product
    shape = result.array.shape
    x = _view(layout, buffers, operand, (*shape[:-1], len(block.depth))).flatten(1, 2)
    y, matrix = _view(layout, buffers, result, shape), _block(tensors[weight], weight, block)
    if result.array.size == shape[-1]:
        torch.mm(x[0], matrix[0], out=y[0, :, 0])
    else:
        y.copy_(torch.bmm(x, matrix).view(y.shape))


def add_outer(
    layout: BufferMap, buffers: Mapping[str, Any], tensors: Arguments, outer: OuterProduct
) -> None:
    target, block, depth, *factors = outer
    left, right = (
        _view(layout, buffers, factor, (*target.shape[:-2], depth, len(side))).flatten(1, 2)
        for factor, side in zip(factors, block[:2], strict=True)
    )
    total = _block(tensors[target], target, block)
    if len(total) == 1:
        total[0].addmm_(left[0].t(), right[0])
    else:
        total.add_(torch.bmm(left.mT, right))
