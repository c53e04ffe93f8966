"""Resumes within an epoch where the training loader keeps no position of its own."""

from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from torchnerv._compat.trainer import training_fetcher


def _loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders, or none if Lightning restores them from their own states."""
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    return [] if any(hasattr(loader, "state_dict") for loader in loaders) else loaders


def _samplers(loader: Any) -> list[Any]:
    return [getattr(x, "sampler", None) for x in (loader, getattr(loader, "batch_sampler", None))]


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """Return those that may decide the order. With several ranks, the epoch does."""
    owners = [x for loader in _loaders(trainer) for x in (loader, *_samplers(loader))]
    own = [getattr(owner, "generator", None) for owner in owners]
    shared = [torch.default_generator] if owners and trainer.world_size == 1 else []
    return shared + [generator for generator in own if isinstance(generator, torch.Generator)]


class ResumePlainLoaders(Callback):
    """Draws the interrupted epoch's order again, and passes over the batches that it has had.

    Lightning would start a `DataLoader` from its first batch, and end the epoch after as many as
    were left. Some rows would then come twice, and others not at all.
    """

    def __init__(self) -> None:
        # Empty in a command's first epoch, whose order follows from the run's seed.
        self._states: list[Tensor] = []
        self._trained = False

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        loop, self._trained = trainer.fit_loop, False
        done = loop.epoch_loop.batch_progress.current.ready
        within = loop.restarting and 0 < done < trainer.num_training_batches
        if not (within and not trainer.is_last_batch and (loaders := _loaders(trainer))):
            self._states = []
            return
        for sampler in (sampler for loader in loaders for sampler in _samplers(loader)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.current_epoch)
        fetcher = training_fetcher(trainer)
        if self._states:
            for generator, state in zip(_generators(trainer), self._states, strict=False):
                generator.set_state(state)
            iter(fetcher)
        before = fetcher.fetched
        for _batch in range(done):
            next(fetcher, None)
        fetcher.fetched = before  # Lightning adds the epoch's batches to that itself

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._trained:
            self._states = [generator.get_state() for generator in _generators(trainer)]

    def on_train_epoch_end(self, *_: Any) -> None:
        self._trained = True

    def state_dict(self) -> dict[str, Any]:
        return {"generators": self._states} if self._states else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._states = state_dict["generators"]
