"""The key `fuse`, which applies `torchnerv.fuse` to a run with a model of the user's own."""

import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn
from tqdm import tqdm

from torchnerv.autofuse.api import fuse, fusion_report
from torchnerv.autofuse.layers import torch_class
from torchnerv.cli.overrides import Config
from torchnerv.compiler.frontend.trust import is_trusted
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint


class ReportFusion(Callback):
    """Prints `fusion_report` after the first training batch, when its loops have all run."""

    _is_due = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_due and trainer.is_global_zero:
            tqdm.write(fusion_report(pl_module), sys.stderr)  # above the progress bar
        self._is_due = False


def fuse_if_asked(module: nn.Module, config: Config, checkpoint: Checkpoint | None = None) -> None:
    """Fuse a task or a model as the key `fuse` says. Where that is null, the checkpoint's does."""
    wanted, may_gain = config["fuse"], any(map(_may_gain, map(type, module.modules())))
    if wanted is None and checkpoint:
        wanted = may_gain and checkpoint.section("fuse", trust=False) is True
    if not isinstance(wanted, bool):
        raise UserError(f"fuse must be true or false, got {wanted!r}")
    if wanted and not may_gain:
        raise UserError(
            "fuse=true is for a model with code of your own, or with torch's GRU, LSTM or RNN. "
            "This one has neither, and torchnerv's own loops have kernels already: set fuse=false"
        )
    if wanted:
        fuse(module)


def _may_gain(kind: type) -> bool:
    is_ours = kind.__module__.startswith("torchnerv.") or is_trusted(kind.__module__)
    return not is_ours or torch_class(kind) is not None
