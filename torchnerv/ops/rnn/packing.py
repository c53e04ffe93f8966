"""Between packed frames and a padded batch whose rows are sorted by length, by one copy each way.

Lengths and batch sizes are on the host, so nothing here waits for a device.
"""

import torch
from torch import Tensor

from torchnerv.utils.masks import real_steps
from torchnerv.utils.transfer import to_device


def other_sizes(sizes: Tensor) -> Tensor:
    """The batch sizes of the steps from the lengths of the rows, or the other way round."""
    return real_steps(sizes, int(sizes[0])).sum(1)


def positions(lengths: Tensor, device: torch.device) -> Tensor:
    """Where each packed frame lies among the `T * B`."""
    real = real_steps(lengths, int(lengths[0]))
    return to_device(real.flatten().nonzero()[:, 0], device)


def packed(padded: Tensor, places: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, places)


def padded(frames: Tensor, places: Tensor, steps: int, batch: int) -> Tensor:
    flat = frames.new_zeros(steps * batch, *frames.shape[1:]).index_copy(0, places, frames)
    return torch.unflatten(flat, 0, (steps, batch))
