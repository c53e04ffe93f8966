"""What `torch.ao.quantization.quantize_dynamic` makes of the recurrent modules.

They are torch's own quantised modules, which here also take token ids, lengths and resets.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.ao.nn.quantized import dynamic
from torch.ao.quantization.quantization_mappings import get_default_dynamic_quant_module_mappings
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

from torchnerv._compat.recurrent import current_weights, weight_names
from torchnerv.nn.gru import GRU
from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.overrides import has_own
from torchnerv.nn.recurrent.arguments import cell_call, layer_call
from torchnerv.nn.recurrent.parameters import own_options
from torchnerv.nn.recurrent.replace import TORCHS, twin
from torchnerv.nn.recurrent.scripted import as_in_torch
from torchnerv.nn.tracing import leaf_call
from torchnerv.ops.rnn.cells import joined
from torchnerv.ops.rnn.cudnn.pieces import cut
from torchnerv.utils.arguments import Lengths, is_integer
from torchnerv.utils.ranges import require_ids, require_lengths


def _features(x: Tensor, size: int) -> Tensor:
    if not is_integer(x):
        return x
    require_ids(x, size)
    return F.one_hot(x, size).float()


def _quantized(kind: type, quantize: Callable[[Any], Any], module: Any) -> Any:
    """Return a module's quantised form, or a float one if it has none."""
    obstacles = {
        "proj_size": module.proj_size,
        "bias=False": not module.bias,
        "a forward of its own": has_own(module, "forward"),
    }
    if lacking := own_options(module) or " and ".join(filter(obstacles.get, obstacles)):
        warnings.warn(
            f"a {type(module).__name__} stays in float32: torch quantises none with {lacking}",
            stacklevel=2,
        )
        return twin(module, type(module))
    plain = twin(module, TORCHS[type_before_parametrizations(module)])
    names = [name for own in weight_names(module) for name in own]
    vars(plain).update(zip(names, current_weights(module), strict=True))
    quantized = quantize(plain)
    quantized.__class__ = kind
    return quantized


class QuantizedLayer(torch.nn.Module):
    """The base of the two quantised layers, which run the pieces between resets as sequences."""

    reset_after, _flat = True, None

    @classmethod
    def from_float(cls, module: Any) -> Any:
        return _quantized(cls, dynamic.GRU.from_float, module)

    @torch.jit.ignore
    def forward(
        self: Any,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Do what the float layer's `forward` does, on a CPU and without gradients."""
        if (
            node := leaf_call(self, QuantizedLayer, input, hx, lengths=lengths, resets=resets)
        ) is not None:
            return node
        data = input.data if isinstance(input, PackedSequence) else input
        plain = isinstance(data, Tensor) and data.is_floating_point() and data.numel()
        if plain and lengths is None and resets is None:
            if isinstance(input, PackedSequence):
                return self.forward_packed(input, hx)
            if input.dim() == 3:
                return self.forward_tensor(input, hx)
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        call, form = layer_call(self, [], like, input, hx, lengths, resets)
        steps, batch = call.input.shape[:2]
        ends = torch.full([batch], steps) if call.lengths is None else call.lengths
        require_lengths(ends, steps)
        if not ends.any():
            output = like.new_zeros(steps, batch, call.directions * self.hidden_size)
            return form.results(output, call.hx.clone())
        backwards = [False, True][: call.directions] * self.num_layers
        pieces = cut(ends, call.resets, backwards, like.device)

        def layers(frames: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
            parts = tuple(x.contiguous() for x in first.split(form.widths, -1))
            packed = PackedSequence(_features(frames, self.input_size), pieces.batch_sizes)
            output, last = self.forward_packed(packed, parts if len(parts) > 1 else parts[0])
            return output.data, joined(last) if len(parts) > 1 else last

        return form.results(*pieces.run(layers, call.input, call.hx))


class QuantizedGRU(QuantizedLayer, dynamic.GRU):  # type: ignore[misc]
    """A dynamically quantised `GRU`."""


class QuantizedLSTM(QuantizedLayer, dynamic.LSTM):  # type: ignore[misc]
    """A dynamically quantised `LSTM`."""


class QuantizedGRUCell(dynamic.GRUCell):
    """A dynamically quantised `GRUCell`."""

    reset_after, _flat, in_torch = True, None, as_in_torch(dynamic.GRUCell.forward)

    @classmethod
    def from_float(cls, module: Any) -> Any:  # type: ignore[override]
        return _quantized(cls, dynamic.GRUCell.from_float, module)

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        """Do what the float cell's `forward` does, on a CPU and without gradients."""
        if torch.jit.is_scripting():
            assert resets is None, "a scripted cell takes no resets"
            return self.in_torch(input, hx)
        else:  # noqa: RET505 (TorchScript skips only a whole branch)
            node = leaf_call(self, QuantizedGRUCell, input, hx, resets)
            if node is not None:
                return node
            like = torch.empty(0, dtype=torch.float32, device="cpu")
            call, batched = cell_call(self, [], like, input, hx, resets)
            h = call.hx if call.resets is None else torch.where(call.resets[..., None], 0, call.hx)
            h = self.in_torch(_features(call.input[0], self.input_size), h[0])
            return h if batched else h.squeeze(0)


get_default_dynamic_quant_module_mappings().update(
    {GRU: QuantizedGRU, LSTM: QuantizedLSTM, GRUCell: QuantizedGRUCell}
)
