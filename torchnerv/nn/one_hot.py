"""Token ids as one-hot rows."""

import torch
from torch import Tensor, nn

from torchnerv.utils.arguments import is_integer, positive
from torchnerv.utils.ranges import checked_ids

MAX_VOCAB_SIZE = 2**24


class OneHot(nn.Module):
    """Maps token ids of any integer type to rows of zeros with a single one.

    A `GRU` takes the ids themselves, which is faster and gives the same result.

    Args:
        vocab_size: The number of distinct ids, at most `2**24`.
        dtype: The rows' float type, by default torch's. It follows `.to()`, `.double()` and so on.

    Shape:
        - input: `[...]`.
        - output: `[..., vocab_size]`.

    Raises:
        ValueError: `vocab_size` is under 1 or over the limit.

    Example:
        >>> OneHot(3)(torch.tensor([2, 0]))
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """

    _like: Tensor

    def __init__(self, vocab_size: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.vocab_size = positive("vocab_size", vocab_size)
        if vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"vocab_size={vocab_size:,} is over the limit of {MAX_VOCAB_SIZE:,}")
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """The float type of the rows."""
        return self._like.dtype

    def forward(self, ids: Tensor) -> Tensor:
        """Return the one-hot row of each id.

        Raises:
            TypeError: The ids are not integers.
            IndexError: An id is outside `[0, vocab_size)`, and the message names it. On a GPU it is
                a device assertion.
        """
        if not is_integer(ids):
            raise TypeError(f"OneHot takes integer ids, got {ids.dtype}")
        ids = checked_ids(ids.long(), self.vocab_size)[..., None]
        return (ids == torch.arange(self.vocab_size, device=ids.device)).to(self.dtype)

    def extra_repr(self) -> str:
        return str(self.vocab_size)
