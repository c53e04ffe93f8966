"""Any model on a batch, by what its `forward` takes."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchnerv._compat.modules import uncompiled
from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import state_argument, state_keyword
from torchnerv.utils.transfer import on_host
from torchnerv.utils.trees import mapped

Batch = dict[str, Tensor]


def further_arguments(function: Callable[..., Any], given: int) -> list[str]:
    """Return the names that a function or a module takes after `given` positional arguments."""
    if isinstance(function, nn.Module):
        function = uncompiled(function).forward
    try:
        parameters = [*inspect.signature(function).parameters.values()][given:]
    except ValueError:  # it is compiled code that tells nothing of its arguments
        return []
    bound = function.keywords if isinstance(function, partial) else {}
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [name for name in named if name not in bound]


def _looks_ahead(model: nn.Module) -> bool:
    """Whether the model reads later steps. Its own word on that goes before its layers'."""
    own = getattr(model, "looks_ahead", getattr(model, "bidirectional", None))
    return any(map(_looks_ahead, model.children())) if own is None else bool(own)


def _goes_on(batch: Batch) -> bool:
    """Whether a sequence of the batch began in the one before."""
    if "resets" not in batch:
        return "lengths" not in batch
    given = {name: batch[name] for name in ("resets", "lengths") if name in batch}
    known: dict[str, Any] = dict(zip(given, on_host(*given.values()), strict=True))
    return bool((~known["resets"][:1].bool() & (known.get("lengths", 1) > 0)).any())


class Caller:
    """Calls a model with a batch's `"inputs"`, its state, and the other fields that it names.

    Attributes:
        recurrent: Whether the model takes a state, and returns the next.
        looks_ahead: Whether it is recurrent and reads later steps, so that it can take only whole
            sequences.
    """

    def __init__(self, model: nn.Module) -> None:
        self._state, self._state_keyword = state_argument(model), state_keyword(model, 1)
        self.recurrent = self._state is not None
        self.looks_ahead = self.recurrent and _looks_ahead(model)
        self._names = [name for name in further_arguments(model, 1) if name != self._state]
        if isinstance(uncompiled(model), nn.TransformerEncoder):
            # To torch's transformer, that is which steps attend to which.
            self._names = [name for name in self._names if name != "mask"]

    def fields(self, batch: Batch) -> Batch:
        """Return the fields that the model gets beside the inputs and the state."""
        return {name: batch[name] for name in self._names if name in batch}

    def _state_for(self, model: nn.Module, batch: Batch, carried: Any) -> Any:
        if "resets" in batch and "resets" not in self._names:
            raise UserError(
                f"the batches have resets, so {type(model).__name__}.forward must take `resets`"
            )
        if self._state in batch:
            return batch[self._state]
        if not self.looks_ahead or carried is None:
            return carried
        if _goes_on(batch):
            raise UserError(
                "the model reads later steps, by a future edge or a bidirectional layer, but a "
                "sequence goes on from one batch to the next, so its outputs would depend on the "
                "chunk size. Give it whole sequences, padded and with their `lengths`. Or look "
                "ahead with past edges and delayed labels, as data.label_delay does"
            )
        return None

    def __call__(self, model: nn.Module, batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """Return the outputs, or the first of a dict of them, and the next state, detached."""
        inputs, fields = batch["inputs"], self.fields(batch)
        if not self.recurrent:
            outputs = model(inputs, **fields)
        elif self._state_keyword:
            fields[self._state_keyword] = self._state_for(model, batch, state)
            outputs, state = model(inputs, **fields)
        else:
            outputs, state = model(inputs, self._state_for(model, batch, state), **fields)
        first = next(iter(outputs.values())) if isinstance(outputs, Mapping) else outputs
        return first, mapped(Tensor.detach, Tensor, state)
