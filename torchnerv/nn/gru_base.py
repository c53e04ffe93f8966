"""What `GRU` and `GRUCell` share: their options, their parameters and the checks on a call."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchnerv._compat import FlatParameters, own_parameters
from torchnerv.ops.arguments import is_integer, positive
from torchnerv.ops.gru.call import Flat, Weights
from torchnerv.ops.gru.cudnn.flat import flatten
from torchnerv.ops.gru.dispatch import BACKENDS
from torchnerv.ops.library import autocasting

Bias = bool | Literal["input"]

GATES = "rzn"


class GRUBase(FlatParameters):
    bidirectional = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: Bias,
        bias_gates: str,
        reset_after: bool,
        backend: str,
    ) -> None:
        super().__init__()
        if bias not in (True, False, "input"):
            raise ValueError(f'bias must be True, False or "input", got {bias!r}')
        if not set(bias_gates) <= set(GATES) or len(set(bias_gates)) < len(bias_gates):
            raise ValueError(
                f'bias_gates names each of "r", "z" and "n" at most once, got {bias_gates!r}'
            )
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
        self.input_size = positive("input_size", input_size)
        self.hidden_size = positive("hidden_size", hidden_size)
        self.bias = bias
        self.bias_gates = "".join(gate for gate in GATES if gate in bias_gates)
        self.reset_after = bool(reset_after)
        self.backend = backend
        self._names: list[list[str]] = []
        self._flat: Flat | None = None

    def _add_weights(self, suffix: str, inputs: int, **factory: Any) -> None:
        hidden, biases = self.hidden_size, len(self.bias_gates) * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (3 * hidden, inputs),
            "weight_hh": (3 * hidden, hidden),
        }
        if self.bias and biases:
            shapes["bias_ih"] = (biases,)
            if self.bias != "input":
                shapes["bias_hh"] = (biases,)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, nn.Parameter(torch.empty(shape, **factory)))
        self._names.append([name + suffix for name in shapes])

    def reset_parameters(self) -> None:
        """Draw every parameter from U(-k, k) with k = 1 / sqrt(hidden_size), as torch does."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Move the parameters into the one buffer that cuDNN reads, so that no call copies them.

        Construction, `.to()`, loading and copying do this. Call it after you replace a parameter.
        """
        # A bias for only some gates is not the shape of its slot, and stays where it is.
        count = 4 if self.bias_gates == GATES else 2
        own = own_parameters(self)
        layers: Any = [[own.get(n) for n in names[:count]] for names in self._names]
        plain = all(parameter is not None for layer in layers for parameter in layer)
        if plain and self.reset_after and self.backend in ("auto", "cudnn"):
            weights = [Weights(*layer) for layer in layers]
            self._flat = flatten(weights, 1 + self.bidirectional, self._flat)
        else:
            self._flat = None

    def _for_all_gates(self, bias: Tensor) -> Tensor:
        present = dict(zip(self.bias_gates, bias.split(self.hidden_size), strict=True))
        return torch.cat([present.get(gate, bias.new_zeros(self.hidden_size)) for gate in GATES])

    def _weights(self) -> list[Weights]:
        layers = []
        for names in self._names:
            tensors = [getattr(self, name) for name in names]
            if self.bias_gates != GATES:
                tensors[2:] = [self._for_all_gates(bias) for bias in tensors[2:]]
            layers.append(Weights(*tensors))
        return layers

    def _input(self, input: Tensor, weight: Tensor, axes: int) -> tuple[Tensor, torch.Size]:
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
        if not tokens and input.shape[-1] != self.input_size:
            raise ValueError(
                f"the last axis of input must be input_size={self.input_size}, "
                f"got {list(input.shape)}"
            )
        return _like_weight("input", input.long() if tokens else input, weight, tokens), sizes

    def _state(self, hx: Tensor | None, weight: Tensor, shape: tuple[int, ...]) -> Tensor:
        if hx is None:
            return weight.new_zeros(shape)
        if not isinstance(hx, Tensor):
            raise TypeError(f"hx must be one tensor, got {type(hx).__name__}")
        if hx.shape != shape:
            raise ValueError(
                f"hx must have shape {list(shape)} for this input, got {list(hx.shape)}"
            )
        return _like_weight("hx", hx, weight, False)

    def _describe(self, **defaults: Any) -> str:
        defaults |= {"bias": True, "bias_gates": GATES, "reset_after": True, "backend": "auto"}
        changed = [
            f"{k}={getattr(self, k)!r}" for k, v in defaults.items() if getattr(self, k) != v
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def _like_weight(name: str, tensor: Tensor, weight: Tensor, tokens: bool) -> Tensor:
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device} but the weights are on {weight.device}")
    if tokens or tensor.dtype == weight.dtype:
        return tensor
    if tensor.is_floating_point() and autocasting(weight.device):
        return tensor.to(weight.dtype)
    raise ValueError(
        f"{name} is {tensor.dtype} but the weights are {weight.dtype}: convert one with .to()"
    )
