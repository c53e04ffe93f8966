"""Lets a validation after `fit` see the very data that `fit` had."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule

_HOOKS = ("prepare_data", "setup", "teardown")


def _skip(*_: Any, **__: Any) -> None:
    """Take the place of a hook. A lambda could not be pickled for a loader's workers."""


class OneSetup(Callback):
    """Keeps a DataModule set up from the end of `fit` to the end of `kept_set_up`.

    Lightning would tear it down, and set it up again for `validate`. A `setup` that splits at
    random would then put training rows into the validation set.
    """

    def __init__(self) -> None:
        self._own: dict[str, Any] | None = None  # those of the hooks that the instance itself had

    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        attributes = vars(trainer.datamodule)
        self._own = {name: attributes[name] for name in _HOOKS if name in attributes}
        attributes.update(dict.fromkeys(_HOOKS, _skip))

    @contextmanager
    def kept_set_up(self, data: LightningDataModule) -> Iterator[None]:
        """Enclose `fit` and the validation, and tear the data down after both."""
        try:
            yield
        finally:
            if self._own is not None:
                for name in _HOOKS:
                    delattr(data, name)
                vars(data).update(self._own)
                self._own = None
                data.teardown(stage="fit")
