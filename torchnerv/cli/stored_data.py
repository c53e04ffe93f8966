"""The batches of a run's own DataModule, rebuilt from its checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.utils import data as torch_data

from torchnerv.cli.overrides import Config
from torchnerv.cli.trainer import note, seed_generators
from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.loaders import EvaluationLoader
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.tasks.calling import Batch
from torchnerv.utils.trees import mapped

# Each loader's method, the stage that it is set up for, and its name, in the order of preference.
_SPLITS = (
    ("predict_dataloader", "predict", "prediction"),
    ("test_dataloader", "test", "test"),
    ("val_dataloader", "validate", "validation"),
)


def _merged(stored: Any, given: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return given
    return stored | {k: _merged(stored.get(k), v) for k, v in given.items() if v is not None}


def with_overrides(checkpoint: Checkpoint, given: Config, trust: bool) -> Config:
    """Return the checkpoint's data section under the keys that were typed, at any depth."""
    if not (stored := checkpoint.section("data", trust)):
        raise UserError(f"{checkpoint.path} does not describe its data")
    if checkpoint.is_export and "path" in stored and given.get("path") is None:
        raise UserError("data.path=... is required: an export does not name its data")
    return _merged(stored, given)


def like_weights(batches: Iterable[Batch], model: nn.Module) -> Iterator[Batch]:
    """Give the inputs the type of a model that was trained wholly in 64 or 16 bits."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def converted(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and dtype != torch.float32 else x

    for batch in batches:
        yield {**batch, "inputs": mapped(converted, Tensor, batch["inputs"])}


def _defines(data: LightningDataModule, method: str) -> bool:
    inherited = [getattr(LightningDataModule, method)]
    if method == "predict_dataloader":  # ours only passes on one of the others, without its name
        inherited.append(BufferDataModule.predict_dataloader)
    found = getattr(data, method)
    return found is not None and getattr(found, "__func__", None) not in inherited


def _single(loader: Any) -> Any:
    """Return the one loader of a list or dict of them. A list of batches is itself a loader."""
    parts = [*loader.values()] if isinstance(loader, Mapping) else loader
    loaders = torch_data.DataLoader | Buffer | EvaluationLoader
    if not isinstance(parts, list | tuple) or not any(isinstance(p, loaders) for p in parts):
        return loader
    if len(parts) > 1:
        raise UserError(f"the data has {len(parts)} loaders for one split, and one is needed")
    return parts[0]


def _in_order(loader: Any) -> Any:
    """Return a loader that neither shuffles nor drops any rows."""
    if isinstance(loader, Buffer):
        loader.close()  # rows that it holds may be in another order
        loader.shuffle = loader.even_ranks = False
        if isinstance(loader, ShuffleBuffer):
            loader.drop_last = False
    if not isinstance(loader, torch_data.DataLoader):
        return loader
    sampler: Any = loader.sampler
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        sampler = sampler.indices
    elif isinstance(loader.dataset, torch_data.IterableDataset):
        if loader.num_workers < 2 and not loader.drop_last:
            return loader
        sampler = None
    elif isinstance(sampler, torch_data.RandomSampler | torch_data.WeightedRandomSampler):
        sampler = None
    elif own_batches or not isinstance(sampler, torch_data.SequentialSampler):
        note("warning: the loader has a sampler of its own, and the rows are in that one's order")
        return loader
    elif not loader.drop_last:
        return loader
    return torch_data.DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=sampler,
        num_workers=min(1, loader.num_workers) if sampler is None else loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _as_dict(batch: Any) -> Batch:
    """A loader without targets often gives the inputs alone, or as the first of a tuple."""
    if isinstance(batch, Mapping) and "inputs" in batch:
        return dict(batch)
    if isinstance(batch, Tensor) or (isinstance(batch, list | tuple) and batch):
        return {"inputs": batch if isinstance(batch, Tensor) else batch[0]}
    found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
    raise UserError(f'a batch must be a dict with "inputs", got {found}')


class StoredData:
    """Within `with`, iterates over a DataModule's prediction, else test, else validation batches.

    The DataModule is seeded, set up and restored as in a run, and its hooks see each batch.

    Args:
        checkpoint: The run's.
        section: What makes the DataModule, as `with_overrides` returns it.
        trainer: Says on which device the batches are.

    Attributes:
        name: Tells the user which split it is.
        by_rows: Whether each batch is known to have its rows on the first axis.
    """

    def __init__(self, checkpoint: Checkpoint, section: Config, trainer: Trainer) -> None:
        self._seed = checkpoint.section("seed", trust=False) or 0
        seed_generators(self._seed)
        self._data = data = build(section)
        if not isinstance(data, LightningDataModule):
            raise UserError("data._target_ must name what makes a LightningDataModule")
        data.trainer, self._device = trainer, trainer.strategy.root_device
        self._state = checkpoint.contents.get(type(data).__qualname__)
        self._source = section["_target_"]

    def _set_up(self, stage: str, method: str) -> Any:
        self._stage = stage
        torch.manual_seed(self._seed)  # as before training's `setup`, which may split at random
        self._data.setup(stage)
        if self._state is not None:
            self._data.load_state_dict(self._state)
        loader = getattr(self._data, method)
        ours = getattr(loader, "__func__", None) is BufferDataModule.test_dataloader
        if ours and isinstance(self._data, BufferDataModule):
            return self._data._evaluation("test")  # and not the validation set in its place
        return _single(loader())

    def __enter__(self) -> Self:
        self._data.prepare_data()
        for method, stage, name in _SPLITS:
            if not _defines(self._data, method):
                continue
            try:
                loader = self._set_up(stage, method)
            except AttributeError:
                if stage != "validate":
                    raise
                loader = self._set_up("fit", method)  # many make their validation set only then
            if loader is not None and not (isinstance(loader, list | tuple) and not loader):
                self._loader, self.name = _in_order(loader), f"the {name} set of {self._source}"
                self.by_rows = isinstance(getattr(loader, "buffer", loader), ShuffleBuffer)
                return self
        raise UserError(f"{self._source} has no prediction, test or validation set")

    def __exit__(self, *_: object) -> None:
        if isinstance(self._loader, Buffer):
            self._loader.close()
        self._data.teardown(self._stage)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            batch = self._data.on_before_batch_transfer(batch, 0)
            batch = self._data.transfer_batch_to_device(batch, self._device, 0)
            yield _as_dict(self._data.on_after_batch_transfer(batch, 0))
