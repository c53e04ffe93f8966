"""Any model on a batch, by what its `forward` takes."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchnerv._compat import uncompiled
from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import takes_state
from torchnerv.utils.trees import mapped

Batch = dict[str, Tensor]


class Caller:
    def __init__(self, model: nn.Module) -> None:
        arguments = inspect.signature(uncompiled(model).forward).parameters
        self.recurrent = takes_state(model)
        self._options = [name for name in ("lengths", "resets") if name in arguments]
        self._warn = getattr(model, "looks_ahead", False)

    def __call__(self, model: nn.Module, batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """The outputs, or the first of a dict of them, and the next state, detached."""
        options = {name: batch[name] for name in self._options if name in batch}
        if not self.recurrent:
            outputs = model(batch["inputs"], **options)
        elif "resets" in batch and "resets" not in options:
            raise UserError(
                f"the batches have resets, so {type(model).__name__}.forward must take `resets`"
            )
        else:
            if self._warn and state is not None and "resets" in batch:
                self._warn = False
                warnings.warn(
                    "the network reads later steps, and gets `fill` for them at each chunk's end, "
                    "so its outputs depend on the chunk size. To look ahead while streaming, use "
                    "past edges and delayed labels",
                    stacklevel=2,
                )
            outputs, state = model(batch["inputs"], state, **options)
        first = next(iter(outputs.values())) if isinstance(outputs, Mapping) else outputs
        return first, mapped(Tensor.detach, Tensor, state)
