"""A language model made of a GRU."""

from typing import Any

from torch import Tensor, nn

from torchnerv.nn.gru import GRU
from torchnerv.ops.arguments import Lengths


class CharRNN(nn.Module):
    """Predicts the next token at every step, with a `GRU` and a linear layer.

    Args:
        vocab_size: The number of distinct token ids.
        hidden_size: The width of the GRU's state.
        num_layers: The number of GRU layers.
        embedding_size: The width of a learnt embedding. With None, the input is one-hot.
        dropout: The probability of dropout on the output of every GRU layer.
        init_range: If given, every parameter starts from U(-init_range, init_range).
        gru_options: `bias`, `bias_gates`, `reset_after` and `backend`, as for `GRU`.

    Shape:
        - ids: `[T, B]`.
        - logits: `[T, B, vocab_size]`.
        - state: `[num_layers, B, hidden_size]`.

    Raises:
        TypeError: `gru_options` has any other option.

    Example:
        >>> logits, state = CharRNN(vocab_size=10, hidden_size=8)(torch.randint(10, (5, 4)))
        >>> logits.shape, state.shape
        (torch.Size([5, 4, 10]), torch.Size([1, 4, 8]))
    """

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        num_layers: int = 1,
        embedding_size: int | None = None,
        dropout: float = 0.0,
        init_range: float | None = None,
        **gru_options: Any,
    ) -> None:
        super().__init__()
        if unknown := gru_options.keys() - {"bias", "bias_gates", "reset_after", "backend"}:
            raise TypeError(f"CharRNN has no option {', '.join(sorted(unknown))}")
        self.embedding = (
            nn.Identity() if embedding_size is None else nn.Embedding(vocab_size, embedding_size)
        )
        self.gru = GRU(
            vocab_size if embedding_size is None else embedding_size,
            hidden_size,
            num_layers,
            dropout=0.0 if num_layers == 1 else dropout,
            **gru_options,
        )
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_size, vocab_size)
        if init_range is not None:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -init_range, init_range)

    def forward(
        self,
        ids: Tensor,
        state: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the state to go on from. The other arguments are `GRU`'s."""
        hidden, state = self.gru(self.embedding(ids), state, lengths=lengths, resets=resets)
        return self.output(self.dropout(hidden)), state
