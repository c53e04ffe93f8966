"""Next-character prediction."""

from typing import Any

from torch import nn

from torchnerv.errors import UserError
from torchnerv.models.vocabulary import Vocabulary
from torchnerv.serialization.checkpoint import KEY
from torchnerv.tasks.task import Task


class LanguageModel(Task):
    """Trains a model whose inputs and targets are the ids of a vocabulary.

    Args:
        model: A module from token ids to logits, such as a `torchnerv.models.CharRNN`.
        vocabulary: The characters that the ids stand for. Checkpoints keep them.
        options: The other arguments of `Task`.
    """

    def __init__(self, model: nn.Module, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(model, **options)
        self.vocabulary = vocabulary

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["vocabulary"] = self.vocabulary.characters

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.vocabulary.characters.startswith(checkpoint[KEY]["vocabulary"]):
            raise UserError(
                "the checkpoint numbers its characters differently: give the data and the task "
                "`vocabulary=Checkpoint.read(path).vocabulary`"
            )
        super().on_load_checkpoint(checkpoint)
