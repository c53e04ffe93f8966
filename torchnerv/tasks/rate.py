"""The learning rate that Lightning's finder gives a task."""

from typing import Any

from lightning import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder
from torch.optim import Optimizer

from torchnerv._compat.trainer import attached_trainer

_NAMES = ("lr", "learning_rate")  # in the order in which the finder looks for them


class TunableRate(LightningModule):
    """Lets `Tuner.lr_find` set the optimizer's rate, through the attribute `lr`.

    On torchnerv's own tasks it may also be set by hand. A user's subclass may keep an `lr` for
    another use, so there it counts only once a finder has run, and only if it has changed since.
    """

    _before_search: tuple[str, Any] | None = None  # the attribute's name, and its value then

    def _named_rate(self, name: str) -> Any:
        return getattr(self, name, self.hparams.get(name))

    def _open_rate(self) -> str:
        """Make sure of an attribute for the finder to set, and return its name."""
        if self._before_search is None:
            names = [name for name in _NAMES if hasattr(self, name) or name in self.hparams]
            if not names:
                self.lr: Any = None
            name = (names or _NAMES)[0]
            self._before_search = name, self._named_rate(name)
        return self._before_search[0]

    def _found_rate(self) -> float | None:
        if type(self).__module__.startswith("torchnerv."):
            rates = (getattr(self, name, None) for name in _NAMES)
            return next((float(rate) for rate in rates if rate is not None), None)
        if self._before_search is None:
            return None
        name, before = self._before_search
        rate = self._named_rate(name)
        unchanged = rate is before or (isinstance(before, int | float) and rate == before)
        return None if rate is None or unchanged else float(rate)

    def _take_rate(self, rate: float) -> None:
        """Go on as if a finder had found this rate."""
        setattr(self, name := self._open_rate(), rate)
        self._before_search = name, None

    def _apply_rate(self, optimizer: Optimizer) -> None:
        """Give a found rate to the fastest parameter group, and keep the others in proportion."""
        callbacks = getattr(attached_trainer(self), "callbacks", ())
        if any(isinstance(callback, LearningRateFinder) for callback in callbacks):
            self._open_rate()
        if (rate := self._found_rate()) is None:
            return
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        if rate not in rates:  # or else the optimizer's factory has read the attribute itself
            for group, own in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (own / max(rates)) if any(rates) else rate
