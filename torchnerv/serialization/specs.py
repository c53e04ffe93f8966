"""Objects from plain dicts in Hydra's notation, without Hydra, and what a stranger may name."""

import pkgutil
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any, TypeGuard

import torch

import torchnerv.models
import torchnerv.nn
from torchnerv.errors import UserError
from torchnerv.serialization.torch_losses import FUNCTIONS


def _classes(module: ModuleType, base: type) -> set[str]:
    members = vars(module).items()
    return {
        f"{module.__name__}.{k}" for k, v in members if isinstance(v, type) and issubclass(v, base)
    }


# Whole names, never prefixes: a dotted path that starts in torch.nn can end anywhere.
MODULES = frozenset().union(
    *(_classes(module, torch.nn.Module) for module in (torch.nn, torchnerv.nn, torchnerv.models))
)
"""What a checkpoint's model may be made of without `trust_checkpoint`."""

RECIPES = MODULES | frozenset(
    _classes(torch.optim, torch.optim.Optimizer)
    | _classes(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
    | {
        f"torchnerv.data.{name}"
        for name in ("ImageDataModule", "SpeechDataModule", "TextDataModule")
    }
    | {
        f"torchnerv.tasks.{name}"
        for name in ("FrameClassifier", "ImageClassifier", "LanguageModel")
    }
    | {f"torchnerv.data.{name}DataModule" for name in ("Effect", "Forecast", "Spotter")}
    | {f"torchnerv.tasks.{name}Task" for name in ("Effect", "Forecast", "Spotter")}
    | {f"torch.nn.functional.{name}" for name in FUNCTIONS}
    | {"torchnerv.go.GoDataModule", "torchnerv.tasks.Task", "torchnerv.tasks.WarmupCosine"}
)
"""Likewise for the rest of its run: the data, the task, the loss and the optimizer."""


def is_spec(entry: Any) -> TypeGuard[dict[str, Any]]:
    """Whether it names something to build, unlike a plain value of a configuration."""
    return isinstance(entry, dict) and isinstance(entry.get("_target_"), str)


def specs_in(entry: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict that has a `_target_`, at any depth."""
    if isinstance(entry, dict):
        if "_target_" in entry:
            yield entry
        entry = list(entry.values())
    if isinstance(entry, list | tuple):
        for item in entry:
            yield from specs_in(item)


def target_of(spec: Any) -> Any:
    """Import and return what a trusted spec names, or None where `build` will say why not."""
    try:
        return pkgutil.resolve_name(spec["_target_"])
    except (AttributeError, ImportError, KeyError, TypeError, ValueError):
        return None


def classes_of(spec: Any) -> tuple[type, ...]:
    """Return the class that a trusted spec names, with its bases. A function has none."""
    return getattr(target_of(spec), "__mro__", ())


def require_known(spec: Any, known: frozenset[str]) -> None:
    """Refuse a spec from a checkpoint that names anything outside `known`, at any depth."""
    for found in specs_in(spec):
        if not isinstance(target := found["_target_"], str) or target not in known:
            raise UserError(
                f"the checkpoint asks to run {target!r}, which is not one of torchnerv's or "
                "torch.nn's classes. If you trust its author, set trust_checkpoint=true"
            )


def without_pipes(spec: Any) -> Any:
    """A spec with `allow_pipes` off at every depth: with it, a path can be any shell command."""
    if isinstance(spec, dict):
        return {k: k != "allow_pipes" and without_pipes(v) for k, v in spec.items()}
    return [without_pipes(item) for item in spec] if isinstance(spec, list) else spec


def build(spec: Any, **extra: Any) -> Any:
    """Call `spec["_target_"]` with the other entries, built in turn, and with `extra`.

    `_args_`, `_partial_` and `_recursive_` mean what they mean to Hydra. Strings stay as they are:
    nothing is interpolated.
    """
    if isinstance(spec, list):
        return [build(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "_target_" not in spec:
        return {key: build(value) for key, value in spec.items()}
    options = dict(spec)
    name, deferred = options.pop("_target_"), options.pop("_partial_", False)
    options.pop("_convert_", None)  # containers are always plain here
    if options.pop("_recursive_", True):
        options = build(options)
    args = options.pop("_args_", ())
    try:
        call = partial(pkgutil.resolve_name(name), *args, **options | extra)
        return call if deferred else call()
    except UserError:
        raise
    except (ImportError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot build {name}: {error}") from error


def build_loss(spec: Any) -> Any:
    """Build a loss. Class weights are a list in a configuration, and a tensor to torch."""
    lists = [k for k in ("weight", "pos_weight") if isinstance((spec or {}).get(k), list)]
    try:
        weights = {key: torch.tensor(spec[key], dtype=torch.float32) for key in lists}
    except (TypeError, ValueError) as error:
        raise UserError(f"loss.{lists[0]} must be a list of numbers") from error
    loss = build(spec, **weights)
    bare = isinstance(loss, partial) and not (loss.args or loss.keywords)
    return loss.func if bare else loss


def build_part(name: str, spec: Any) -> Any:
    """Build a task's argument of this name."""
    return build_loss(spec) if name == "loss" and is_spec(spec) else build(spec)
