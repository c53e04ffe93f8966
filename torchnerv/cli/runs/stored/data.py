"""The batches of a run's own DataModule, rebuilt from its checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils import data as torch_data

from torchnerv.cli.launch.trainer import seed_generators
from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.stored.loader_order import in_order
from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.loaders import EvaluationLoader
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.tasks.calling import Batch
from torchnerv.utils.trees import mapped

SPLITS = ("predict", "test", "val")
"""Those that can be predicted on, in the order of preference."""

NAMES = {"predict": "prediction", "test": "test", "val": "validation", "train": "training"}
_STAGES = {"predict": "predict", "test": "test", "val": "validate", "train": "fit"}

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def build_data(section: Config) -> LightningDataModule:
    """Build a DataModule of the user's."""
    if not isinstance(data := build(section), LightningDataModule):
        raise UserError("data._target_ must name what makes a LightningDataModule")
    return data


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
    """Give the batches the type of a model that was trained wholly in 64 or 16 bits."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def converted(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() else x

    for batch in batches:
        yield batch if dtype == torch.float32 else mapped(converted, Tensor, batch)


def transferred(
    batch: Any,
    device: torch.device,
    data: LightningDataModule,
    task: LightningModule | None = None,
) -> Any:
    """Pass a batch through Lightning's three hooks. The DataModule's replace the task's."""
    for hook, arguments in zip(TRANSFER_HOOKS, [(0,), (device, 0), (0,)], strict=True):
        owner = data if task is None or is_overridden(hook, data) else task
        batch = getattr(owner, hook)(batch, *arguments)
    return batch


def as_dict(batch: Any) -> Batch:
    """A loader without targets often gives the inputs alone, or as the first of a tuple."""
    if isinstance(batch, Mapping) and "inputs" in batch:
        return dict(batch)
    if isinstance(batch, Tensor) or (isinstance(batch, list | tuple) and batch):
        return {"inputs": batch if isinstance(batch, Tensor) else batch[0]}
    found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
    raise UserError(f'a batch must be a dict with "inputs", got {found}')


def _defines(data: LightningDataModule, method: str) -> bool:
    inherited = [getattr(LightningDataModule, method)]
    if method == "predict_dataloader":  # ours only passes on one of the others, without its name
        inherited.append(BufferDataModule.predict_dataloader)
    found = getattr(data, method)
    return found is not None and getattr(found, "__func__", None) not in inherited


def _only_loader(loader: Any) -> Any:
    """Return the one loader of a list or dict of them. A list of batches is itself a loader."""
    parts = [*loader.values()] if isinstance(loader, Mapping) else loader
    loaders = torch_data.DataLoader | Buffer | EvaluationLoader
    if not isinstance(parts, list | tuple) or not any(isinstance(p, loaders) for p in parts):
        return loader
    if len(parts) > 1:
        raise UserError(f"the data has {len(parts)} loaders for one split, and one is needed")
    return parts[0]


class StoredData:
    """Within `with`, iterates over a DataModule's prediction, else test, else validation batches.

    The DataModule is seeded, set up and restored as in a run, and its hooks see each batch.

    Args:
        checkpoint: The run's.
        section: What makes the DataModule, as `with_overrides` returns it.
        trainer: Says on which device the batches are.
        split: One of `SPLITS`, to take that one alone.

    Attributes:
        module: The DataModule.
        loader: Gives the batches as they are before the hooks.
        name: Tells the user which split it is.
        by_rows: Whether each batch is known to have its rows on the first axis.
    """

    def __init__(
        self, checkpoint: Checkpoint, section: Config, trainer: Trainer, split: str | None = None
    ) -> None:
        self._seed = checkpoint.section("seed", trust=False) or 0
        seed_generators(self._seed)
        self.module = data = build_data(section)
        data.trainer, self._device = trainer, trainer.strategy.root_device
        self._state = checkpoint.contents.get(type(data).__qualname__)
        self._source, self._splits = section["_target_"], [split] if split else SPLITS
        self.loader: Any = None
        self._stage: str | None = None
        data.prepare_data()

    def _set_up(self, stage: str, method: str) -> Any:
        self._stage = stage
        torch.manual_seed(self._seed)  # as before training's `setup`, which may split at random
        self.module.setup(stage)
        if self._state is not None:
            self.module.load_state_dict(self._state)
        loader = getattr(self.module, method)
        ours = getattr(loader, "__func__", None) is BufferDataModule.test_dataloader
        if ours and isinstance(self.module, BufferDataModule):
            return self.module._evaluation("test")  # which does not refuse where there is none
        return _only_loader(loader())

    def open(self, split: str) -> bool:
        """Go over to a split, which may also be `"train"`, and return whether the data has it."""
        if not _defines(self.module, method := f"{split}_dataloader"):
            return False
        try:
            loader = self._set_up(_STAGES[split], method)
        except AttributeError:
            if split != "val":
                raise
            loader = self._set_up("fit", method)  # many make their validation set only then
        if loader is None or (isinstance(loader, list | tuple) and not loader):
            return False
        self.loader, self.name = in_order(loader), f"the {NAMES[split]} set of {self._source}"
        self.by_rows = isinstance(self.loader, ShuffleBuffer)
        return True

    def close(self) -> None:
        if isinstance(self.loader, Buffer):
            self.loader.close()
        if self._stage:
            self.module.teardown(self._stage)

    def __enter__(self) -> Self:
        if not any(map(self.open, self._splits)):
            *others, last = (NAMES[split] for split in self._splits)
            names = f"{', '.join(others)} or {last}" if others else last
            raise UserError(f"{self._source} has no {names} set")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            yield as_dict(transferred(batch, self._device, self.module))
