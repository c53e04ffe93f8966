"""A user's tasks that do more than call their model, and data that divides one file."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

from tests.cli.own import X
from torchnerv.data import SequenceBufferDataModule, ShuffleBufferDataModule
from torchnerv.tasks import FrameClassifier, ImageClassifier, Task


def _scaled(batch):
    return batch | {"inputs": batch["inputs"] / 100}


class InHook(Task):
    def on_after_batch_transfer(self, batch, _):
        return {name: x / 100 if x.is_floating_point() else x for name, x in batch.items()}


class InStep(Task):
    def validation_step(self, batch, batch_idx):
        self.log("val/mean", batch["targets"].float().mean())
        super().validation_step(_scaled(batch), batch_idx)


class InPlace(Task):
    def on_validation_batch_start(self, batch, *_):
        batch["inputs"].div_(100)


class Wrapping(Task):
    def __init__(self, model, **options):
        super().__init__(nn.Sequential(nn.Identity(), model), **options)
        self.model[0].register_forward_hook(lambda _, __, x: x / 100)


class Remembering(Task):
    """Learns its scale in training, half in a buffer and half in an entry of the checkpoint."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("scale", torch.ones(()))
        self.more = 1

    def on_fit_start(self):
        super().on_fit_start()
        self.scale.fill_(10)
        self.more = 10

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["more"] = self.more

    def on_load_checkpoint(self, checkpoint):
        super().on_load_checkpoint(checkpoint)
        self.more = checkpoint["more"]

    def on_before_batch_transfer(self, batch, _):
        return batch | {"inputs": batch["inputs"] / self.scale / self.more}


class _Scoring(Task):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.error(batch["inputs"], batch["targets"]), batch_size=1)

    def on_validation_epoch_end(self):
        pass


class ByHand(_Scoring):
    def error(self, x, y):
        return (y - (self(x / 100).type_as(y) + 5)).square().mean()


class Plain(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x).flatten(), y.flatten())


class Clamping(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x.clamp(-1000, 1000)), y)


class ClampingOutputs(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x).clamp(min=-1000), y)


class Reordering(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x)[:, [1, 0, 2]], y)


class Transposing(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x).t(), y.t())


class Unmatched(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x).sum() / 100, y.sum())


class Predicting(Unmatched):
    def predict_step(self, batch, batch_idx):
        return self(batch["inputs"]) / 100


class Peeking(_Scoring):
    def error(self, x, y):
        return F.mse_loss(self(x + y.mean()), y)


class Inverting(ImageClassifier):
    def on_after_batch_transfer(self, batch, _):
        return batch | {"inputs": 255 - batch["inputs"]}


class Counting(ImageClassifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val/images", float(len(batch["targets"])))


class Louder(FrameClassifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch | {"inputs": batch["inputs"] + 3}, batch_idx)


def one_sequence():
    reader = [{"inputs": X, "targets": X.flip(-1)}]
    options = {"batch_size": 2, "chunk_size": 4, "max_block_rows": 8}
    return SequenceBufferDataModule(reader, reader, **options)


def _blocks(x):
    return [{"inputs": x, "targets": x.flip(-1)}]


def divided(path, val_path=None, test=False):
    x = torch.from_numpy(np.load(path))
    val = x[-5:] if val_path is None else torch.from_numpy(np.load(val_path))
    parts = [_blocks(x[:-10]), _blocks(val), _blocks(x[-10:-5]) if test else None]
    return ShuffleBufferDataModule(*parts, batch_size=4, buffer_size=64)


class Divided(lightning.LightningDataModule):
    """Splits at random in `setup`, after a constructor that draws too."""

    def __init__(self, path, predict=None, **loading):
        super().__init__()
        self.path, self.predict, self.loading, _ = path, predict, loading, torch.rand(3)

    def setup(self, stage):
        self.x = torch.from_numpy(np.load(self.path))
        self.train, self.val = random_split([_blocks(x)[0] for x in self.x], [0.8, 0.2])

    def train_dataloader(self):
        return DataLoader(self.train, 4, **self.loading)

    def val_dataloader(self):
        return DataLoader(self.val, 4)

    def predict_dataloader(self):
        rows = {"all": TensorDataset(self.x), "val": self.val}.get(self.predict)
        return DataLoader(rows, 7) if rows else []


class Seen(lightning.Callback):
    """Keeps each training row's first value."""

    def on_train_batch_start(self, trainer, task, batch, _):
        Seen.rows += batch["inputs"][:, 0].tolist()
