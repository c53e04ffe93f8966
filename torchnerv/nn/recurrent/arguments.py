"""From the arguments of a module's `forward` to the standard form of a call, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchnerv._compat.recurrent import is_expanded, unexpanded
from torchnerv.ops.rnn import packing
from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cells import CELLS, Weights, joined
from torchnerv.utils.arguments import Lengths, as_lengths, as_resets, is_integer
from torchnerv.utils.operators import autocasting
from torchnerv.utils.saved import own_mask, own_values


def _like_weight(name: str, tensor: Tensor, weight: Tensor, tokens: bool = False) -> Tensor:
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device} but the weights are on {weight.device}")
    if tokens or tensor.dtype == weight.dtype:
        return tensor
    if tensor.is_floating_point() and autocasting(weight.device):
        return tensor.to(weight.dtype)
    raise ValueError(
        f"{name} is {tensor.dtype} but the weights are {weight.dtype}: convert one with .to()"
    )


def _checked_input(input: Any, size: int, weight: Tensor, axes: int) -> tuple[Tensor, torch.Size]:
    """Check an input with `axes` time and batch axes, or one fewer. Also return their sizes."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    tokens = is_integer(input)
    sizes = input.shape if tokens else input.shape[:-1]
    if input.dim() - (not tokens) not in (axes, axes - 1):
        raise ValueError(
            f"integer input is token ids, which have {axes} axes ({axes - 1} unbatched) and no "
            f"features, got {list(input.shape)}. If these are features, convert them to floats."
            if tokens
            else f"input must have {axes + 1} axes ({axes} unbatched), got {list(input.shape)}"
        )
    if not tokens and input.shape[-1] != size:
        raise ValueError(
            f"the last axis of input must be input_size={size}, got {list(input.shape)}"
        )
    return own_values(
        _like_weight("input", input.long() if tokens else input, weight, tokens)
    ), sizes


def mode_of(module: Any) -> str:
    """Return torch's name for the cell. A program may use a GRU's attribute for its own ends."""
    mode = module.mode
    return mode if isinstance(mode, str) and mode in CELLS else "GRU"


def state_widths(module: Any) -> list[int]:
    """Return the width of the state, or those of an LSTM's h and c."""
    width = getattr(module, "proj_size", 0) or module.hidden_size
    return [width, module.hidden_size] if mode_of(module) == "LSTM" else [width]


def _checked_state(hx: Any, widths: list[int], weight: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the state with its parts side by side, given the `sizes` of its other axes."""
    if hx is None:
        return weight.new_zeros((*sizes, sum(widths)))
    parts = {"hx": hx}
    if len(widths) > 1:
        stacked = isinstance(hx, Tensor) and hx.dim() == len(sizes) + 2
        if not (stacked or isinstance(hx, (tuple, list))) or len(hx) != 2:
            raise TypeError(f"hx must be a pair of tensors (h_0, c_0), got {type(hx).__name__}")
        parts = {"h_0": hx[0], "c_0": hx[1]}
    for (name, part), width in zip(parts.items(), widths, strict=True):
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} must be one tensor, got {type(part).__name__}")
        if part.shape != (shape := (*sizes, width)):
            raise ValueError(
                f"{name} must have shape {list(shape)} for this input, got {list(part.shape)}"
            )
    return own_values(joined([_like_weight(name, part, weight) for name, part in parts.items()]))


def _is_per_sample(weights: list[Weights]) -> bool:
    return any(is_expanded(tensor) for layer in weights for tensor in layer)


def _reordered(state: Tensor, rows: Tensor | None) -> Tensor:
    return state if rows is None else state.index_select(1, rows)


class Form(NamedTuple):
    """How the caller has laid a layer's arguments out, and so expects its results.

    Attributes:
        places: Where the frames of a `packed` input lie among the padded ones.
    """

    batched: bool
    batch_first: bool
    widths: list[int]
    packed: Any = None
    places: Tensor | None = None

    def results(self, output: Any, h_n: Tensor) -> tuple[Any, Any]:
        """Return a call's output and state in this form."""
        if self.places is not None:
            output = PackedSequence(packing.packed(output, self.places), *self.packed[1:])
            h_n = _reordered(h_n, self.packed.unsorted_indices)
        elif not self.batched:
            output, h_n = output.squeeze(1), h_n.squeeze(1)
        elif self.batch_first:
            output = output.transpose(0, 1)
        if len(self.widths) == 1:
            return output, h_n
        dense = torch.contiguous_format  # and no views, which could not be detached in place
        return output, tuple(x.clone(memory_format=dense) for x in h_n.split(self.widths, -1))


def layer_call(
    layer: Any,
    weights: list[Weights],
    like: Tensor,
    input: Any,
    hx: Any,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Call, Form]:
    """Check a layer's arguments, whose floats must have the dtype and the device of `like`."""
    packed = places = order = None
    like = unexpanded(like)
    if isinstance(input, PackedSequence):
        if lengths is not None or resets is not None:
            raise ValueError(
                "a PackedSequence takes neither lengths nor resets: pass a padded tensor"
            )
        packed, lengths, order = input, packing.other_sizes(input.batch_sizes), input.sorted_indices
        places = packing.positions(lengths, input.data.device)
        input = packing.padded(input.data, places, len(input.batch_sizes), len(lengths))
    input, sizes = _checked_input(input, layer.input_size, like, axes=2)
    if resets is not None:
        resets = as_resets(resets, sizes, like.device)

    form = Form(len(sizes) == 2, layer.batch_first, state_widths(layer), packed, places)
    if not form.batched:
        input, resets = input[:, None], None if resets is None else resets[:, None]
    elif layer.batch_first and places is None:
        input, resets = input.transpose(0, 1), None if resets is None else resets.t()
    batch, directions = input.shape[1], 2 if layer.bidirectional else 1
    if form.batched:
        hx = _checked_state(hx, form.widths, like, (layer.num_layers * directions, batch))
    else:
        hx = _checked_state(hx, form.widths, like, (layer.num_layers * directions,))[:, None]
    call = Call(
        input,
        _reordered(hx, order),
        weights,
        None if lengths is None else own_mask(as_lengths(lengths, batch, like.device)),
        own_mask(resets),
        directions,
        layer.reset_after,
        layer.dropout if layer.training else 0.0,
        layer._flat,
        mode_of(layer),
        _is_per_sample(weights),
    )
    return call, form


def cell_call(
    cell: Any, weights: list[Weights], like: Tensor, input: Any, hx: Any, resets: Tensor | None
) -> tuple[Call, bool]:
    """Check the arguments of a `GRUCell` likewise. Also return whether they are batched."""
    like = unexpanded(like)
    input, sizes = _checked_input(input, cell.input_size, like, axes=1)
    hx = _checked_state(hx, [cell.hidden_size], like, sizes)
    added = (None,) if sizes else (None, None)
    if resets is not None:
        resets = as_resets(resets, sizes, like.device)[added]
    call = Call(
        input[added],
        hx[added],
        weights,
        resets=own_mask(resets),
        reset_after=cell.reset_after,
        flat=cell._flat,
        per_sample=_is_per_sample(weights),
    )
    return call, bool(sizes)
