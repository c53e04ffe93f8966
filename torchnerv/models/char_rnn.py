"""A language model made of a recurrent layer."""

from typing import Any

from torch import Tensor, nn

from torchnerv.nn.gru import GRU
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.rnn import RNN
from torchnerv.utils.arguments import Lengths

_CELLS = {"gru": GRU, "lstm": LSTM, "rnn": RNN}
_OF_THE_GRU = {"bias_gates": "rzn", "reset_after": True}  # with their defaults


class CharRNN(nn.Module):
    """Predicts the next token at every step, with a recurrent layer and a linear layer.

    Args:
        vocab_size: The number of distinct token ids.
        hidden_size: The width of the layer's state.
        num_layers: The number of recurrent layers.
        embedding_size: The width of a learnt embedding. With None, the input is one-hot.
        dropout: The probability of dropout on the output of every recurrent layer.
        init_range: If given, every parameter starts from U(-init_range, init_range).
        cell: `"gru"`, `"lstm"` or `"rnn"`, which is also the layer's name in the model.
        options: The layer's `bias` and `backend`, and a GRU's `bias_gates` and `reset_after`.

    Shape:
        - ids: `[T, B]`.
        - logits: `[T, B, vocab_size]`.
        - state: `[num_layers, B, hidden_size]`, or a pair of those for an LSTM.

    Raises:
        TypeError: `options` has any other option.
        ValueError: `cell` is unknown, or is given an option that only a GRU has.

    Example:
        >>> logits, state = CharRNN(vocab_size=10, hidden_size=8)(torch.randint(10, (5, 4)))
        >>> logits.shape, state.shape
        (torch.Size([5, 4, 10]), torch.Size([1, 4, 8]))
    """

    cell = "gru"

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        num_layers: int = 1,
        embedding_size: int | None = None,
        dropout: float = 0.0,
        init_range: float | None = None,
        *,
        cell: str = "gru",
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - {"bias", "bias_gates", "reset_after", "backend"}:
            raise TypeError(f"CharRNN has no option {', '.join(sorted(unknown))}")
        if (kind := _CELLS.get(str(cell).lower())) is None:
            raise ValueError(f"cell must be one of {', '.join(_CELLS)}, got {cell!r}")
        for name, default in _OF_THE_GRU.items() if kind is not GRU else ():
            if options.pop(name, default) != default:
                raise ValueError(f"{name} is an option of cell=gru, but the cell is {cell}")
        self.cell = cell.lower()
        self.embedding = (
            nn.Identity() if embedding_size is None else nn.Embedding(vocab_size, embedding_size)
        )
        layer = kind(
            vocab_size if embedding_size is None else embedding_size,
            hidden_size,
            num_layers,
            dropout=0.0 if num_layers == 1 else dropout,
            **options,
        )
        self.add_module(self.cell, layer)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_size, vocab_size)
        if init_range is not None:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -init_range, init_range)

    def forward(
        self,
        ids: Tensor,
        state: Any = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the logits and the state to go on from. The other arguments are the layer's."""
        layer = getattr(self, self.cell)
        hidden, state = layer(self.embedding(ids), state, lengths=lengths, resets=resets)
        return self.output(self.dropout(hidden)), state
