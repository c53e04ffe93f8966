"""The options and the parameters of a recurrent module."""

import math
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from torchnerv._aliases import current_backend
from torchnerv._compat.modules import own_parameters
from torchnerv._compat.recurrent import (
    FlatParameters,
    current_weights,
    is_expanded,
    name_weights,
    weight_names,
)
from torchnerv.nn.recurrent.arguments import mode_of
from torchnerv.ops.rnn.call import Flat
from torchnerv.ops.rnn.cells import CELLS, Weights
from torchnerv.ops.rnn.cudnn.flat import flatten
from torchnerv.ops.rnn.dispatch import BACKENDS, require_backend
from torchnerv.utils.arguments import positive

Bias = bool | Literal["input"]

GATES = "rzn"

_FIELDS = dict(
    zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"), Weights._fields, strict=True)
)


class Recurrent(FlatParameters):
    """Holds the weights of some layers and directions, under torch's names."""

    bidirectional, proj_size = False, 0
    reset_after, bias_gates = True, GATES  # which only a GRU can change
    _flat = cast(Flat | None, None)  # TorchScript would try to resolve an annotation
    __jit_ignored_attributes__ = ("_flat",)
    _first_backend = "auto"

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: Bias, backend: str
    ) -> None:
        nn.Module.__init__(self)  # the constructors of torch's layers know fewer options
        if bias not in (True, False, "input"):
            raise ValueError(f'bias must be True, False or "input", got {bias!r}')
        require_backend(backend)
        self.mode = mode
        self.bias: Any = bias if bias == "input" else bool(bias)
        self.input_size = positive("input_size", input_size)
        self.hidden_size = positive("hidden_size", hidden_size)
        self._first_backend = backend
        if not hasattr(type(self), "backend"):
            self.backend = backend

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
        own, count = own_parameters(self), None if self.bias_gates == GATES else 2
        layers = [{name: own.get(name) for name in names[:count]} for names in weight_names(self)]
        plain = all(parameter is not None for layer in layers for parameter in layer.values())
        if plain and self.reset_after and backend_of(self) in ("auto", "cudnn"):
            weights = [_as_weights(layer) for layer in layers]
            self._flat = flatten(weights, 1 + self.bidirectional, self._flat, mode_of(self))
        else:
            self._flat = None

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if self._flat is not None:
            state["_flat"] = tuple(self._flat)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_all_weights" not in state:  # a GRU that was pickled without torch's attributes
            vars(self).update({"mode": "GRU"} | state)
            name_weights(self, vars(self).pop("_names"))
            state = dict(vars(self))
        if state.get("_flat") is not None:
            state["_flat"] = Flat(*state["_flat"])
        for name in ("backend", "_first_backend"):
            if isinstance(state.get(name), str):
                state[name] = current_backend(state[name])
        super().__setstate__(state)


def create_parameters(module: Recurrent, inputs: dict[str, int], **factory: Any) -> None:
    """Give a module its parameters, given the suffix and the input's width of each layer."""
    hidden, names = module.hidden_size, []
    stacked = CELLS[module.mode].gates * hidden
    biases = len(module.bias_gates) * hidden if module.mode == "GRU" else stacked
    for suffix, width in inputs.items():
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (stacked, width),
            "weight_hh": (stacked, module.proj_size or hidden),
        }
        if module.bias and biases:
            shapes["bias_ih"] = (biases,)
            if module.bias != "input":
                shapes["bias_hh"] = (biases,)
        if module.proj_size:
            shapes["weight_hr"] = module.proj_size, hidden
        for name, shape in shapes.items():
            module.register_parameter(name + suffix, nn.Parameter(torch.empty(shape, **factory)))
        names.append([name + suffix for name in shapes])
    name_weights(module, names)
    module.reset_parameters()
    module.flatten_parameters()


def backend_of(module: Recurrent) -> str:
    """Return the backend to run. A subclass may use the attribute for something of its own."""
    backend = getattr(module, "backend", None)
    if isinstance(backend, str) and backend in BACKENDS:
        return backend
    is_ours = type(module).__module__.startswith("torchnerv.")
    return str(backend) if is_ours else module._first_backend


def _as_weights(tensors: dict[str, Any]) -> Weights:
    return Weights(**{_FIELDS["_".join(name.split("_")[:2])]: x for name, x in tensors.items()})


def _for_all_gates(module: Recurrent, bias: Tensor) -> Tensor:
    if is_expanded(bias):
        raise ValueError(
            f"torch has no per-sample gradient for bias_gates={module.bias_gates!r}: use "
            "torch.func.vmap with torch.func.grad"
        )
    present = dict(zip(module.bias_gates, bias.split(module.hidden_size), strict=True))
    return torch.cat([present.get(gate, bias.new_zeros(module.hidden_size)) for gate in GATES])


def weights_of(module: Recurrent) -> list[Weights]:
    """Return the weights as they are now, with zeros for the gates that have no bias."""
    layers, flat, start = [], current_weights(module), 0
    for names in weight_names(module):
        tensors = flat[start : start + len(names)]
        start += len(names)
        if module.bias_gates != GATES:
            tensors[2:] = [b if b is None else _for_all_gates(module, b) for b in tensors[2:]]
        w_hr = tensors.pop() if module.proj_size else None
        layers.append(Weights(*tensors, w_hr=w_hr))  # type: ignore[misc]
    return layers


def own_options(module: Recurrent) -> str:
    """Return the options that are set and that torch's module lacks, or an empty text."""
    is_set = {
        'bias="input"': module.bias == "input",
        "reset_after=False": not module.reset_after,
        f"bias_gates={module.bias_gates!r}": module.bias and module.bias_gates != GATES,
    }
    return " and ".join(option for option in is_set if is_set[option])


def described(module: Recurrent, **defaults: Any) -> str:
    """Return the sizes, and the options that differ from their defaults."""
    defaults |= {"bias": True, "bias_gates": GATES, "reset_after": True, "backend": "auto"}
    values = {k: backend_of(module) if k == "backend" else getattr(module, k) for k in defaults}
    changed = [f"{k}={value!r}" for k, value in values.items() if value != defaults[k]]
    return ", ".join([str(module.input_size), str(module.hidden_size), *changed])
