"""Text from a trained character model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.loops.scan import scan
from torchnerv.models.char_rnn import CharRNN
from torchnerv.models.vocabulary import Vocabulary

_CHUNK = 250  # characters that one scan generates


def sample(
    model: nn.Module,
    vocabulary: Vocabulary,
    prompt: str = "",
    length: int = 500,
    temperature: float = 0.8,
    seed: int | None = None,
) -> Iterator[str]:
    """The `length` characters that follow `prompt`, one at a time.

    Args:
        model: In evaluation mode, called as `logits, state = model(ids, state)`.
        prompt: If empty, the model starts after a line break, or else after its first character.
        temperature: Divides the logits. Zero takes the likeliest character.
        seed: The same seed gives the same text. With None, every call differs.
    """
    if not isinstance(length, int) or length < 0:
        raise UserError(f"length must be a whole number of characters, got {length!r}")
    if not isinstance(temperature, int | float) or not temperature >= 0:
        raise UserError(f"temperature must be a number from 0 up, got {temperature!r}")
    start = prompt or ("\n" if "\n" in vocabulary.characters else vocabulary.characters[0])
    ids = vocabulary.encode(start, "the prompt").long()
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    device = next(model.parameters()).device

    def step(carry: tuple[Tensor, Any], waits: Tensor) -> tuple[tuple[Tensor, Any], Tensor]:
        """Each character waits an exponential time at the rate of its odds, and the first wins."""
        logits, state = model(carry[0][:, None].to(device), carry[1])
        scores = logits[-1, :, : len(vocabulary)].cpu().double()  # the model may have spare ids
        if not scores.isfinite().all():
            raise UserError("the model's output is not finite: its training has diverged")
        if temperature:
            scores = ((scores - scores.amax(1, keepdim=True)) / temperature).exp() / waits
        ids = scores.argmax(1)
        return (ids, state), ids

    @torch.no_grad()
    def characters() -> Iterator[str]:
        carry, done = (ids, None), 0
        # Another model's state may change its shape, which a scan's carry must not.
        chunk = _CHUNK if type(model) is CharRNN and device.type == "cpu" else 1
        while count := min(chunk if done else 1, length - done):
            waits = torch.empty(count, 1, len(vocabulary), dtype=torch.float64, device="cpu")
            for own in waits:
                own.exponential_(generator=generator)
            carry, found = step(carry, waits[0]) if count == 1 else scan(step, carry, waits)
            done += count
            yield from vocabulary.decode(found.flatten())

    return characters()
