"""How frames reach a model, in training and in prediction alike."""

from dataclasses import dataclass
from typing import Any

from torchnerv.data.buffers.base import Buffer, sides
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.data.readers.table import Table
from torchnerv.data.speech.delay import DelayedLabels
from torchnerv.utils.arguments import at_least, positive


@dataclass(frozen=True)
class Batching:
    """The fields are `SpeechDataModule`'s arguments."""

    batch_size: int
    buffer_size: int
    context: Any
    chunk_size: int | None = None
    label_delay: int = 0

    def __post_init__(self) -> None:
        positive("data.batch_size", self.batch_size)
        at_least(0, "data.label_delay", self.label_delay)
        if self.chunk_size is not None:
            positive("data.chunk_size", self.chunk_size)
        if self.context is not None:
            object.__setattr__(self, "context", sides("data.context", self.context))

    def buffer(self, frames: Any, drop_last: bool = False, **options: Any) -> Buffer:
        if self.label_delay and isinstance(frames, Table):
            frames = DelayedLabels(frames, self.label_delay)
        options |= {
            "batch_size": self.batch_size,
            "context": self.context and {"inputs": self.context},
        }
        if self.chunk_size is None:
            return ShuffleBuffer(
                frames, buffer_size=self.buffer_size, drop_last=drop_last, **options
            )
        return SequenceBuffer(frames, chunk_size=self.chunk_size, **options)
