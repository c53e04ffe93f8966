"""A task's arguments on their way into a checkpoint. `loading` takes them out again."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from torchnerv._compat.modules import uncompiled
from torchnerv.errors import UserError
from torchnerv.serialization import specs
from torchnerv.serialization.describe import describe
from torchnerv.serialization.torch_losses import torch_class
from torchnerv.utils.trees import mapped, tensors_of

PARTS = ("model", "loss", "optimizer", "scheduler")
STORED_APART = ("model", "config", "vocabulary", "facts")  # each has its own place in a checkpoint

_LARGEST_TENSOR = 2**16  # values. More than that is data rather than a setting.


@dataclass(frozen=True)
class Missing:
    """Stands for a function that a checkpoint could not give back, and refuses to be called.

    So a loaded task can predict without its loss, and be scored without its optimizer.

    Attributes:
        message: The cause and the cure.
        configured: The checkpoint's `config` names it, but is not trusted.
    """

    message: str
    configured: bool = False

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(self.message)


def has_our_constructor(task: type) -> bool:
    owner = next(kind for kind in task.__mro__ if "__init__" in vars(kind))
    return owner.__module__.startswith("torchnerv.")


def alike(first: Any, second: Any) -> bool:
    """Whether two specs are the same. `==` cannot compare the tensors in them."""
    return mapped(Tensor.tolist, Tensor, first) == mapped(Tensor.tolist, Tensor, second)


def _is_configured(name: str, value: Any, config: Mapping[str, Any]) -> bool:
    """Whether `config[name]` builds this part, as far as shows without running others' code."""
    if isinstance(value, Missing):
        return value.configured
    if not specs.is_spec(spec := config.get(name)):
        return name in config and spec is None and value is None
    module, _, attribute = spec["_target_"].rpartition(".")
    target = getattr(sys.modules.get(module), attribute, None)
    if name == "model":
        other_class = isinstance(target, type) and not isinstance(uncompiled(value), target)
        return not (other_class and describe(value))
    try:
        specs.require_known(spec, specs.RECIPES)
    except UserError:
        if value is not None and spec.get("_partial_") and target:
            return partial(value).func is target
        return not isinstance(target, type) or isinstance(value, target)
    try:
        return alike(describe(specs.build_part(name, spec)), describe(value))
    except UserError:
        return False


def described_parts(task: Any, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the `PARTS` that `config` does not build: each as a spec, or else as `"unknown"`.

    A constructor of the user's own may have made other parts of those that `config` gave it.
    """
    found, config, ours = {}, config or {}, has_our_constructor(type(task))
    for name, value in zip(PARTS, task._parts(), strict=True):
        if not (_is_configured(name, value, config) if ours else specs.is_spec(config.get(name))):
            found[name] = None if value is None else describe(value) or "unknown"
    return found


def _setting(value: Any) -> Any:
    """Return a spec that gives this argument back whole, or None if there is none."""
    if isinstance(value, nn.Module):  # whose weights may be nowhere in the checkpoint
        return describe(value) if torch_class(value) or not value.state_dict() else None
    if any(specs.specs_in(value)):  # it is a spec itself, which would come back built
        return None
    spec = describe(value)
    return spec if sum(map(Tensor.numel, tensors_of(spec))) <= _LARGEST_TENSOR else None


def _described_call(task: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return what a constructor of the user's own is called with, as a checkpoint can hold it.

    Returns:
        For each argument that is not left at its default, `{"value": spec}`. Where it has no spec,
        it is `"stored"` if it has another place in the checkpoint, else `"function"` or `"object"`.
    """
    signature = inspect.signature(task.__init__)  # type: ignore[misc]
    try:
        given = signature.bind_partial(None, *args, **kwargs).arguments
    except TypeError:  # which the constructor is about to raise
        return {}
    named: dict[str, Any] = {}
    for name, value in [*given.items()][1:]:
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.kind is not parameter.VAR_POSITIONAL and value is not parameter.default:
            named[name] = value
    config = named["config"] if isinstance(named.get("config"), dict) else {}
    found: dict[str, Any] = {}
    for name, value in named.items():
        if name == "model" and isinstance(value, nn.Module):
            found[name] = "stored"
        elif (spec := _setting(value)) is not None or value is None:
            found[name] = {"value": spec}
        elif name in STORED_APART:
            found[name] = "stored"
        elif name in PARTS:
            found[name] = "stored" if _is_configured(name, value, config) else "function"
        else:
            is_function = callable(value) and not isinstance(value, nn.Module | type)
            found[name] = "function" if is_function else "object"
    return found


class KeepsArguments(LightningModule):
    """Notes what a subclass's own constructor is called with, so that loading can do the same."""

    _arguments: dict[str, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        if not has_our_constructor(cls):
            vars(task)["_arguments"] = _described_call(cls, args, kwargs)
        return task

    def _described_arguments(self) -> dict[str, Any]:
        """With `save_hyperparameters`, the subclass has chosen which of its own are to be kept."""
        return {
            name: record
            for name, record in (self._arguments or {}).items()
            if name in (*PARTS, *STORED_APART) or not self.hparams
        }


def own_dtype(model: nn.Module) -> str | None:
    """Return the name of the one dtype that the model's real weights have, unless it is float32."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if len(dtypes) != 1 or dtypes == {torch.float32}:
        return None
    return str(dtypes.pop()).removeprefix("torch.")
