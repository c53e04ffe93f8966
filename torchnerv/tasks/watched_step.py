"""Watches a step of the user's own, to see what the model gets and which values are scored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchnerv.utils.trees import tensors_of

# These leave most values as they are, so one batch need not show what they do.
_LIMITS = {"abs", "clamp", "clamp_max", "clamp_min", "clip", "hardtanh", "leaky_relu", "maximum"}
_LIMITS |= {"minimum", "nan_to_num", "relu", "relu6", "threshold"}


class ModelCall(NamedTuple):
    """The tensors among a call's arguments, and what it returned."""

    arguments: list[Tensor]
    returned: Any

    @property
    def outputs(self) -> Tensor | None:
        """The first tensor that was returned. A state comes after it."""
        return next(iter(tensors_of(self.returned)), None)


def _is_loss(name: str) -> bool:
    return name.endswith(("_loss", "kl_div")) or "cross_entropy" in name


class WatchedStep(TorchFunctionMode):
    """Follows the model's outputs through a step, up to where they first meet the targets.

    What has become of them by then is what the step scores. One of torch's losses counts as such a
    meeting too. The model itself runs unwatched.

    Args:
        targets: Any container of the batch's targets.

    Attributes:
        calls: Those of the model.
        scored: The values that met the targets, once some have.
        limited: Whether the outputs went through a clamp, or the like, before that.
    """

    def __init__(self, targets: Any) -> None:
        super().__init__()
        self.calls: list[ModelCall] = []
        self.scored: Tensor | None = None
        self.limited = False
        # What derives from either, by `id`. The tensors are kept, so that no id is used again.
        self._of_outputs: dict[int, Tensor] = {}
        self._of_targets = {id(x): x for x in tensors_of(targets)}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = tensors_of((args, kwargs)) if self.scored is None else []
        name = getattr(func, "__name__", "")
        if name == "to" or name.endswith("_as"):  # they take only a type or a shape from the second
            given = given[:1]
        outputs = [x for x in given if id(x) in self._of_outputs]
        targets = any(id(x) in self._of_targets for x in given)
        if outputs and (targets or _is_loss(name)) and outputs[0].is_floating_point():
            self.scored = outputs[0].clone()
        elif outputs and name.strip("_") in _LIMITS:
            self.limited = True
        result = func(*args, **kwargs or {})
        if outputs or targets:
            written = given[:1] if name == "__setitem__" else []
            derived = self._of_targets if targets else self._of_outputs
            derived |= {id(x): x for x in [*tensors_of(result), *written]}
        return result

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Enclose one step."""
        arguments: list[Tensor] = []

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            mode.close()
            arguments[:] = tensors_of((args, kwargs))

        def after(_: nn.Module, args: Any, returned: Any) -> None:
            self.calls.append(ModelCall(arguments.copy(), returned))
            self._of_outputs |= {id(x): x for x in tensors_of(returned)}
            mode.enter_context(self)

        with (
            model.register_forward_pre_hook(before, with_kwargs=True),
            model.register_forward_hook(after),
            ExitStack() as mode,
        ):
            mode.enter_context(self)
            yield
