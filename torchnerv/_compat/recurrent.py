"""How torch's recurrent layers keep their weights."""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import in_dispatch_mode, transforms_active

_CUDNN_MODES = "RNN_RELU", "RNN_TANH", "LSTM", "GRU"


def flatten_rnn_weights(
    tensors: list[Tensor], mode: str, layers: int, bidirectional: bool
) -> Tensor:
    """Have cuDNN lay out a stack's tensors, with both biases of each layer, in one buffer."""
    each, number = len(tensors) // layers // (1 + bidirectional), _CUDNN_MODES.index(mode)
    projection, hidden = tensors[4].shape if each == 5 else (0, tensors[1].shape[1])
    return torch._cudnn_rnn_flatten_weight(
        tensors, each, tensors[0].shape[1], number, hidden, projection, layers, False, bidirectional
    )


class FlatParameters(nn.Module):
    """Calls its `flatten_parameters` whenever torch has given the parameters other memory."""

    def flatten_parameters(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.flatten_parameters()
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        if local_metadata.get("assign_to_params_buffers"):  # `assign=True`
            self.flatten_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.flatten_parameters()


def weight_names(layer: Any) -> list[list[str]]:
    """Return the names of a recurrent module's weights, for each layer and direction."""
    return layer._all_weights


def name_weights(module: Any, names: list[list[str]]) -> None:
    """Give a module the names of its weights, and all else that `nn.RNNBase` keeps about them."""
    module._all_weights = names
    if isinstance(module, nn.RNNBase):
        module._flat_weights_names = [name for own in names for name in own]
        weights = [
            module._parameters.get(n, vars(module).get(n)) for n in module._flat_weights_names
        ]
        module._flat_weights = weights
        module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]


def current_weights(module: Any) -> list[Tensor]:
    """Return a recurrent module's weights, in the order of `weight_names`, as torch's reads them.

    A layer keeps them in a list, in which a program may put others. That list holds until one of
    the attributes that it was made from is another tensor.
    """
    if not isinstance(module, nn.RNNBase):
        return [getattr(module, name) for name in module._all_weights[0]]
    names = module._flat_weights_names
    named: list[Any] = [getattr(module, name, None) for name in names]
    listed: list[Any] = module._flat_weights
    refs = module._flat_weight_refs
    if all(w is None or (r is not None and r() is w) for w, r in zip(named, refs, strict=False)):
        found = [*listed]
    elif torch.compiler.is_exporting():  # which has put other tensors into all the attributes
        found = [
            own if w is None or (r and r() is not own and not isinstance(own, nn.Parameter)) else w
            for w, own, r in zip(named, listed, refs, strict=True)
        ]
    else:
        found = [own if w is None else w for w, own in zip(named, listed, strict=True)]
        # No tracer's tensor is to stay in the list, nor one that a parametrization has computed.
        eager = not (torch.compiler.is_compiling() or transforms_active() or in_dispatch_mode())
        if eager and all(name in module._parameters or name in vars(module) for name in names):
            module._flat_weights = [*found]
            module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in found]
    for name, weight in zip(names, found, strict=True):
        if weight is None:
            raise AttributeError(f"this {type(module).__name__} has no {name}")
    return found


def parameter_picker(module: Any) -> Callable[[Any], Sequence[Tensor]]:
    """Return a quick `current_weights` for such modules. It gives only parameters, or nothing."""
    names = [name for own in module._all_weights for name in own]
    pick, is_layer = itemgetter(*names), isinstance(module, nn.RNNBase)

    def parameters(module: Any) -> Sequence[Tensor]:
        own = module.__dict__
        try:
            found = pick(own["_parameters"])
            # Lists compare by identity first. Other tensors have no single truth value.
            is_listed = not is_layer or [*found] == own["_flat_weights"]
        except (KeyError, RuntimeError):
            return ()
        return found if is_listed and own.keys().isdisjoint(names) else ()

    return parameters


CALLED_BY_RNN_FORWARD = "permute_hidden", "_update_flat_weights", "_init_flat_weights"
"""The methods by which a subclass can change what the `forward` of torch's layers computes."""


def is_expanded(weight: Tensor | None) -> bool:
    """Whether it collects per-sample gradients. Importing that class would load the compiler."""
    return type(weight).__name__ == "ExpandedWeight"


def unexpanded(weight: Any) -> Tensor:
    """Return the parameter that a weight stands for if it `is_expanded`, or else the weight."""
    return weight.orig_weight if is_expanded(weight) else weight


class RecurrentBase(nn.RNNBase):
    """Offers the list of weights that `nn.RNNBase` keeps for torch's own functions."""

    def listed_weights(self) -> list[Tensor]:
        if not torch.jit.is_scripting():
            self._update_flat_weights()
        return self._flat_weights  # type: ignore[return-value]

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        # What a parametrization has computed could not be copied. torch computes it anew at need.
        for k, weight in enumerate(self._flat_weights):
            if weight is not None and not weight.is_leaf:
                self._flat_weights[k] = stale = weight.detach()
                self._flat_weight_refs[k] = weakref.ref(stale)
        return self
