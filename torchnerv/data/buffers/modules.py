"""The buffers as Lightning DataModules."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lightning import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder

from torchnerv.data.buffers.base import Buffer, Device
from torchnerv.data.buffers.blocks import Reader
from torchnerv.data.buffers.loaders import EvaluationLoader, TrainingLoader
from torchnerv.data.buffers.seeds import following, run_seed
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.errors import UserError

Split = Reader | tuple[Reader, ...]


class BufferDataModule(LightningDataModule):
    """Delivers batches on the trainer's device, and keeps the position in its checkpoints.

    A subclass says in `_buffer` what each stage reads.
    """

    _PREDICTS_WHOLE_BLOCKS = True

    _shared_seed: int | None = None
    _tuned = False  # whether the trainer has a batch-size finder
    _built_for: int | None = None  # the batch size that the loaders have

    def __init__(self, buffer_device: Device = "auto") -> None:
        super().__init__()
        self.buffer_device = buffer_device
        self._loaders: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None
        self._drawn = False  # whether training has gone on from the restored position

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        """The buffer for `"train"`, `"val"` or `"test"`, with `options` over its own."""
        raise NotImplementedError

    def _placed(self, stage: str, **options: Any) -> Buffer | None:
        if self.buffer_device != "auto":
            options["device"] = self.buffer_device
        if trainer := self.trainer:
            device = trainer.strategy.root_device
            place = {"rank": trainer.global_rank, "world_size": trainer.world_size}
            options = {"device": device, "batch_device": device} | place | options
        with following(self._shared_seed):
            return self._buffer(stage, **options)

    def _has_loader(self, stage: str) -> bool:
        """Loaders are kept until `batch_size` changes, as Lightning's finder makes it do."""
        if (size := getattr(self, "batch_size", None)) != self._built_for:
            self.teardown(stage)
            self._loaders, self._built_for = {}, size
        return stage in self._loaders

    def _largest_batch(self, buffer: Buffer) -> int | None:
        return buffer.largest_batch

    def _keep(self, stage: str, loader: Any) -> None:
        self._loaders[stage] = loader
        if self._tuned and (largest := self._largest_batch(loader.buffer)) is not None:
            # The finder doubles the size for as long as it is under this length.
            loader.dataset = range(largest // 2 + 1)

    def train_dataloader(self) -> TrainingLoader:
        """Return the loader of the training set, at a restored position if there is one.

        Raises:
            UserError: There is no training data, or it does not fill one batch on each rank.
        """
        if not self._has_loader("train"):
            if (buffer := self._placed("train")) is None:
                raise UserError("there is no training data")
            if buffer.sized and len(buffer) == 0:
                raise UserError("the training data does not fill one batch on each rank")
            self._keep("train", TrainingLoader(buffer, self.trainer))
            self._drawn = self.trainer is not None  # without one, it may be a mere peek
            if self._restored is not None:
                self._loaders["train"].load_state_dict(self._restored)
        return self._loaders["train"]

    def _evaluation(self, stage: str) -> EvaluationLoader | list[Any]:
        """Every row once, in the readers' order. Lightning takes an empty list for no data."""
        if not self._has_loader(stage):
            if (buffer := self._placed(stage, shuffle=False, even_ranks=False)) is None:
                return []
            self._keep(stage, EvaluationLoader(buffer, self.trainer))
        return self._loaders[stage]

    def val_dataloader(self) -> EvaluationLoader | list[Any]:
        """Return a loader of every validation row once, in order, or `[]` if there are none."""
        return self._evaluation("val")

    def test_dataloader(self) -> EvaluationLoader:
        """Return a loader of every test row once, in order.

        Raises:
            UserError: The data has no test set.
        """
        if isinstance(loader := self._evaluation("test"), list):
            raise UserError(
                f"this {type(self).__name__} has no test set. To score its validation set, call "
                "trainer.validate in place of trainer.test"
            )
        return loader

    def predict_dataloader(self) -> EvaluationLoader | list[Any]:
        """Return a loader of the test set, or else of the validation set, with each block whole."""
        if not self._has_loader("predict"):
            options = {"shuffle": False, "even_ranks": False}
            if not (buffer := self._placed("test", **options) or self._placed("val", **options)):
                return []
            if self._PREDICTS_WHOLE_BLOCKS:
                buffer.for_prediction()
            self._keep("predict", EvaluationLoader(buffer))
        return self._loaders["predict"]

    def setup(self, stage: str) -> None:
        """A trainer that has made no step starts at the beginning, or at a position just loaded."""
        trainer: Any = self.trainer
        if trainer is not None and (stage != "fit" or trainer.global_step > 0):
            self._restored = self.state_dict()["train"]
        elif self._drawn:
            self._restored = None
        self.teardown(stage)
        self._loaders = {}  # they were placed for another trainer, or for none
        if trainer is not None:
            self._shared_seed = trainer.strategy.broadcast(run_seed())
            self._tuned = any(isinstance(each, BatchSizeFinder) for each in trainer.callbacks)

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            if not isinstance(loader, list):
                loader.buffer.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _split_identity(self) -> dict[str, Any]:
        """Return plain values that tell this validation set from any other."""
        return {}

    def same_split(self, state: dict[str, Any] | None) -> bool:
        """Whether a `state_dict` was taken with this validation set."""
        return all((state or {}).get(key) == value for key, value in self._split_identity().items())

    def state_dict(self) -> dict[str, Any]:
        loader = self._loaders.get("train")
        position = self._restored if loader is None else loader.state_dict()
        return self._split_identity() | {"train": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored, self._drawn = state_dict["train"], False
        if "train" in self._loaders:  # with no position, the state is from before any training
            loader = self._loaders["train"]
            loader.load_state_dict(self._restored or loader.state_dict() | {"epoch": 0, "batch": 0})


class SplitDataModule(BufferDataModule):
    """Shuffles rows from the readers `train` and `val`, which a subclass sets. `val` has a
    `fingerprint`, and `train` may be None."""

    train: Any
    val: Any

    def __init__(
        self, batch_size: int, buffer_size: int | None, buffer_device: Device, seed: int | None
    ) -> None:
        super().__init__(buffer_device)
        self.batch_size, self.seed = batch_size, seed
        self.buffer_size = batch_size if buffer_size is None else buffer_size
        self._shuffling([{"a": [0]}])  # refuses before the long work

    def _shuffling(self, reader: Reader, **options: Any) -> ShuffleBuffer:
        options |= {"batch_size": self.batch_size, "buffer_size": self.buffer_size}
        return ShuffleBuffer(reader, seed=self.seed, **options)

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        reader = {"train": self.train, "val": self.val}.get(stage)
        return None if reader is None else self._shuffling(reader, **options)

    def _split_identity(self) -> dict[str, Any]:
        return {"validation": self.val.fingerprint}


class _OfReaders(BufferDataModule):
    _BUFFER: type[ShuffleBuffer] | type[SequenceBuffer]

    def __init__(
        self,
        train: Split,
        val: Split | None = None,
        test: Split | None = None,
        *,
        buffer_device: Device = "auto",
        **options: Any,
    ) -> None:
        super().__init__(buffer_device)
        if own := options.keys() & {"device", "batch_device"}:
            raise UserError(f"{min(own)} is the trainer's. To move the buffer, set buffer_device")
        self._splits, self._options = {"train": train, "val": val, "test": test}, options
        for stage in self._splits:
            # A mistake shows here, and nothing is read.
            if self._buffer(stage) is None and stage != "test":
                setattr(self, f"{stage}_dataloader", None)  # so Lightning knows there is none

    @property
    def batch_size(self) -> int:
        return self._options["batch_size"]

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._options["batch_size"] = size

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        if (split := self._splits[stage]) is None:
            return None
        several = isinstance(split, tuple) and not any(isinstance(r, Mapping) for r in split)
        readers: Any = split if several else (split,)
        if stage != "train" and "drop_last" in self._options:
            options["drop_last"] = False
        given = {key: self._options[key] for key in ("rank", "world_size") if key in self._options}
        return self._BUFFER(*readers, **self._options | options | given)

    @cached_property
    def _validation(self) -> list[int] | None:
        buffer = self._buffer("val")
        return buffer.state_dict()["data"] if buffer else None

    def _split_identity(self) -> dict[str, Any]:
        return {"validation": self._validation}


class ShuffleBufferDataModule(_OfReaders):
    """Gives Lightning a `ShuffleBuffer` for each split, which is a reader or a tuple of them.

    Validation and test count every row once, unshuffled, whatever the number of ranks.

    Args:
        buffer_device: `"auto"` keeps the buffer on the trainer's device, and `"cpu"` on the host.
        options: Those of `ShuffleBuffer`.

    Example:
        >>> train, val = ([{"inputs": torch.randn(rows, 3)}] for rows in (8, 5))
        >>> data = ShuffleBufferDataModule(train, val, batch_size=4, buffer_size=100)
        >>> [len(batch["inputs"]) for batch in data.val_dataloader()]
        [4, 1]
    """

    _BUFFER = ShuffleBuffer


class SequenceBufferDataModule(_OfReaders):
    """Gives Lightning a `SequenceBuffer` for each split.

    The arguments are those of `ShuffleBufferDataModule`, with the options of `SequenceBuffer`.

    Example:
        >>> train = [{"inputs": torch.randn(10, 3)}, {"inputs": torch.randn(10, 3)}]
        >>> data = SequenceBufferDataModule(train, batch_size=2, chunk_size=5)
        >>> [list(batch["inputs"].shape) for batch in data.train_dataloader()]
        [[5, 2, 3], [5, 2, 3]]
    """

    _BUFFER = SequenceBuffer
