"""Between a `PackedSequence` and a padded batch, by one gather each way."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The batch `[T, B, ...]` with rows in their original order, its lengths, and the position of
    each packed frame among the `T * B`."""
    data, sizes = packed.data, packed.batch_sizes
    steps, batch = len(sizes), int(sizes[0])
    real = torch.arange(batch, device=sizes.device) < sizes[:, None]
    times, rows = real.nonzero().to(data.device).unbind(1)
    lengths = real.sum(0).to(data.device)
    if packed.sorted_indices is not None:
        rows, lengths = packed.sorted_indices[rows], lengths[packed.unsorted_indices]
    positions = times * batch + rows
    padded = data.new_zeros(steps * batch, *data.shape[1:]).index_copy(0, positions, data)
    return padded.unflatten(0, (steps, batch)), lengths, positions


def repack(padded: Tensor, positions: Tensor, like: PackedSequence) -> PackedSequence:
    data = padded.flatten(0, 1).index_select(0, positions)
    return PackedSequence(data, like.batch_sizes, like.sorted_indices, like.unsorted_indices)
