"""A class for each image, or a move for each Go position."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.nn import ImageInput, PackedConv2d
from torchnerv.ops.penalty import gram
from torchnerv.serialization.checkpoint import KEY, require_same_classes
from torchnerv.serialization.metadata import ImageFacts
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.task import Task


class ImageClassifier(Task):
    """A `Task` that also logs `val/cosine`, which is what the dot penalty lowers.

    That is the mean absolute cosine between the outputs of two filters, over the whole validation
    set, in the last convolution that has several.

    Args:
        facts: An `ImageDataModule`'s. Checkpoints keep them, and training first gives their mean
            and deviation to the model's `ImageInput`.

    Attributes:
        cosines: Of all pairs of those filters, at the last validation.
    """

    def __init__(self, model: nn.Module, facts: ImageFacts | None = None, **options: Any) -> None:
        super().__init__(model, **options)
        self.facts, modules = facts, list(model.modules())
        self.cosines: Tensor | None = None
        self._inputs = [m for m in modules if isinstance(m, ImageInput)][:1]
        self._watched = [
            m for m in modules if isinstance(m, nn.Conv2d | PackedConv2d) and m.out_channels > 1
        ][-1:]
        if facts and not self._inputs and (any(facts.mean) or set(facts.std) != {1}):
            raise UserError(
                "the model has no torchnerv.nn.ImageInput to normalise the uint8 images: begin it "
                "with one, or set data.normalize=false"
            )

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.facts and self._inputs:
            self._inputs[0].normalize.set(*torch.tensor([self.facts.mean, self.facts.std]))

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._products = torch.zeros((), dtype=torch.float64)

    def _add_products(self, layer: nn.Module, arguments: Any, output: Tensor) -> None:
        self._products = self._products + gram.products(output).cpu()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        hooks = [layer.register_forward_hook(self._add_products) for layer in self._watched]
        try:
            super().validation_step(batch, batch_idx)
        finally:
            for hook in hooks:
                hook.remove()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        products = sum(self._from_all_ranks(self._products), torch.zeros((), dtype=torch.float64))
        if products.dim():
            self.cosines = gram.cosines(products)[0]
            pairs = ~torch.eye(len(products), dtype=torch.bool)
            self.log("val/cosine", float(self.cosines[pairs].abs().mean()))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["images"] = self.facts and vars(self.facts)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_same_classes(checkpoint, "images", self.facts)
        super().on_load_checkpoint(checkpoint)
