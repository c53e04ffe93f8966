"""cuDNN has no resets, but a reset only cuts a row into separate sequences.

So the pieces of all rows are packed as sequences of their own. The plan for that is made on the
host, and each tensor is then moved by one index operation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnerv.ops.rnn import packing
from torchnerv.utils.transfer import to_device


class Pieces(NamedTuple):
    """Where the frames and states of a padded batch go among its pieces, the longest piece first.

    Attributes:
        batch_sizes: How many pieces have each step, on the host, as in a `PackedSequence`.
        places: Where each packed frame lies among the `T * B`.
        entering: For each piece's first state, its row of `hx`, or one past the last for zeros.
        leaving: For each row of `h_n`, its row among the pieces' last states followed by `hx`.
    """

    batch_sizes: Tensor
    places: Tensor
    entering: Tensor
    leaving: Tensor

    def first_states(self, hx: Tensor) -> Tensor:
        rows = torch.cat([hx.flatten(0, 1), hx.new_zeros(1, hx.shape[2])])
        return rows.index_select(0, self.entering).view(len(hx), -1, hx.shape[2])

    def last_states(self, of_pieces: Tensor, hx: Tensor) -> Tensor:
        rows = torch.cat([of_pieces.flatten(0, 1), hx.flatten(0, 1)])
        return rows.index_select(0, self.leaving).view(hx.shape)

    def run(
        self, layers: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], input: Tensor, hx: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply `layers` to the packed pieces, and put its results back in the rows' places."""
        frames, h_n = layers(packing.packed(input, self.places), self.first_states(hx))
        return packing.padded(frames, self.places, *input.shape[:2]), self.last_states(h_n, hx)


def cut(
    lengths: Tensor, resets: Tensor | None, backwards: Sequence[bool], device: torch.device
) -> Pieces:
    """Plan a call that has at least one real step.

    Args:
        lengths, resets: On the host.
        backwards: For each layer and direction, whether it runs from the end. If the first does,
            each piece is packed in reverse, so that cuDNN can run forwards.
        device: Where the indices go.
    """
    ends, batch = lengths.numpy(), len(lengths)
    real = np.arange(ends.max()) < ends[:, None]  # [B, T]
    fresh = np.zeros_like(real) if resets is None else resets.numpy().T[:, : real.shape[1]] & real
    rows, starts = (fresh | (real & (np.arange(real.shape[1]) == 0))).nonzero()
    last = np.append(rows[1:] != rows[:-1], True)
    sizes = np.where(last, ends[rows], np.roll(starts, -1)) - starts

    order = np.argsort(-sizes, kind="stable")
    rows, starts, sizes, last = rows[order], starts[order], sizes[order], last[order]
    batch_sizes = len(sizes) - np.bincount(sizes).cumsum()[:-1]
    step = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
    piece = np.arange(len(step)) - (batch_sizes.cumsum() - batch_sizes)[step]
    times = starts[piece] + (sizes[piece] - 1 - step if backwards[0] else step)

    # Forwards, the state enters a row's first piece unless step 0 resets, and leaves its last.
    # In reverse it enters the last, and leaves the first. A row without pieces keeps it.
    first, states = starts == 0, len(backwards)
    entering = np.full((states, len(rows)), states * batch)
    leaving = states * len(rows) + np.arange(states * batch).reshape(states, batch)
    for k, reverse in enumerate(backwards):
        enters, leaves = (last, first) if reverse else (first & ~fresh[rows, 0], last)
        entering[k, enters] = k * batch + rows[enters]
        leaving[k, rows[leaves]] = k * len(rows) + np.flatnonzero(leaves)

    indices = [times * batch + rows[piece], entering.ravel(), leaving.ravel()]
    sent = to_device(torch.from_numpy(np.concatenate(indices)), device)
    return Pieces(torch.from_numpy(batch_sizes), *sent.split([len(part) for part in indices]))
