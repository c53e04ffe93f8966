"""From stored images to a model's input, on the batch and on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.nn.normalize import Normalize
from torchnerv.nn.tracing import leaf_call, leaf_function
from torchnerv.utils.arguments import at_least, positive, switch


class ImageInput(nn.Module):
    """Crops, flips and normalises images whose values are from 0 to 255, such as uint8.

    The result is float, in the channels-last memory format. In evaluation mode nothing is random:
    the crop is the centre, and nothing is flipped. Each channel's statistics are in `normalize`, a
    `Normalize` that changes no value until they are set.

    Args:
        channels: The number of channels of an image.
        crop: The side of a square, which each image has at a place of its own. By default the
            result is as large as the image.
        pad: The number of black pixels added on each side first, so that a crop can move further.
        flip: Whether to mirror each image from left to right with a probability of one half.

    Shape:
        - input: `[B, channels, H, W]`.
        - output: `[B, channels, crop, crop]`, or the input's shape without `crop`.

    Example:
        >>> images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
        >>> x = ImageInput(3, crop=28, flip=True)(images)
        >>> x.shape, x.dtype
        (torch.Size([2, 3, 28, 28]), torch.float32)
    """

    def __init__(
        self, channels: int, crop: int | None = None, pad: int = 0, flip: bool = False
    ) -> None:
        super().__init__()
        self.crop = None if crop is None else positive("crop", crop)
        self.pad, self.flip = at_least(0, "pad", pad), switch("flip", flip)
        self.normalize = Normalize(channels)

    def forward(self, images: Tensor) -> Tensor:
        """Return the images as a model's input.

        Raises:
            ValueError: The images are not `[B, channels, H, W]`, or `crop` exceeds the padded size.
        """
        if (node := leaf_call(self, ImageInput, images)) is not None:
            return node
        mean = self.normalize.mean
        x = _window(_checked(images, mean), self.crop, self.pad, self.flip, self.training)
        x = x.to(mean.dtype, memory_format=torch.contiguous_format, copy=True)
        return self.normalize(x).permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return f"crop={self.crop}, pad={self.pad}, flip={self.flip}"


@leaf_function
def _checked(images: Tensor, mean: Tensor) -> Tensor:
    if not torch.jit.is_tracing() and (images.dim() != 4 or images.shape[1] != len(mean)):
        raise ValueError(f"the images must be [B, {len(mean)}, H, W], got {list(images.shape)}")
    return images


def _places(batch: int, size: int, kept: int, device: torch.device) -> Tensor:
    start = torch.randint(size - kept + 1, (batch, 1), device=device)
    return start + torch.arange(kept, device=device)


@leaf_function
def _window(images: Tensor, crop: int | None, pad: int, flip: bool, training: bool) -> Tensor:
    """Pad, crop and flip the images, and return them as `[B, H, W, C]`."""
    rows, columns = (crop, crop) if crop else images.shape[2:]
    x = (F.pad(images, [pad] * 4) if pad else images).permute(0, 2, 3, 1)
    batch, height, width, _ = x.shape
    if not torch.jit.is_tracing() and (rows > height or columns > width):
        raise ValueError(f"crop={crop} is larger than images of {list(images.shape[2:])}")
    if not (training and (flip or (rows, columns) != (height, width))):
        return x.narrow(1, (height - rows) // 2, rows).narrow(2, (width - columns) // 2, columns)
    down, across = _places(batch, height, rows, x.device), _places(batch, width, columns, x.device)
    if flip:
        mirrored = torch.rand(batch, 1, device=x.device) < 0.5
        across = torch.where(mirrored, across.flip(1), across)
    each = torch.arange(batch, device=x.device)
    return x[each[:, None, None], down[:, :, None], across[:, None]]
