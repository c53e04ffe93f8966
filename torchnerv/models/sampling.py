"""Text from a trained character model."""

from collections.abc import Iterator

import torch
from torch import nn

from torchnerv.errors import UserError
from torchnerv.models.vocabulary import Vocabulary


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

    @torch.no_grad()
    def characters(ids: torch.Tensor) -> Iterator[str]:
        state = None
        for _ in range(length):
            logits, state = model(ids[:, None].to(device), state)
            scores = logits[-1, 0, : len(vocabulary)].cpu().double()  # the model may have spare ids
            if not scores.isfinite().all():
                raise UserError("the model's output is not finite: its training has diverged")
            if temperature == 0:
                ids = scores.argmax()[None]
            else:
                odds = ((scores - scores.max()) / temperature).exp()
                ids = torch.multinomial(odds, 1, generator=generator)
            yield vocabulary.decode(ids)

    return characters(ids)
