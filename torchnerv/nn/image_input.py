"""From stored images to a model's input, on the batch and on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.nn.arguments import at_least, positive, switch
from torchnerv.nn.normalize import Normalize


class ImageInput(nn.Module):
    """Crops, flips and normalises images `[B, C, H, W]` of values from 0 to 255, such as uint8.

    The result is float, with its channels last. In evaluation mode nothing is random: the crop is
    the centre, and nothing is flipped.

    Args:
        crop: The side of a square, which each image has at a place of its own. By default all.
        pad: Black pixels around each image first, so that a crop can move further.
        flip: Mirror half of the images.
    """

    def __init__(
        self, channels: int, crop: int | None = None, pad: int = 0, flip: bool = False
    ) -> None:
        super().__init__()
        self.crop = None if crop is None else positive("crop", crop)
        self.pad, self.flip = at_least(0, "pad", pad), switch("flip", flip)
        self.normalize = Normalize(channels)

    def _places(self, batch: int, size: int, kept: int, device: torch.device) -> Tensor:
        start = torch.randint(size - kept + 1, (batch, 1), device=device)
        return start + torch.arange(kept, device=device)

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() != 4 or images.shape[1] != len(self.normalize.mean):
            raise ValueError(
                f"the images must be [B, {len(self.normalize.mean)}, H, W], "
                f"got {list(images.shape)}"
            )
        rows, columns = (self.crop, self.crop) if self.crop else images.shape[2:]
        x = (F.pad(images, [self.pad] * 4) if self.pad else images).movedim(1, -1)
        batch, height, width, _ = x.shape
        if rows > height or columns > width:
            raise ValueError(f"crop={self.crop} is larger than images of {list(images.shape[2:])}")
        if self.training and (self.flip or (rows, columns) != (height, width)):
            down = self._places(batch, height, rows, x.device)
            across = self._places(batch, width, columns, x.device)
            if self.flip:
                mirrored = torch.rand(batch, 1, device=x.device) < 0.5
                across = torch.where(mirrored, across.flip(1), across)
            each = torch.arange(batch, device=x.device)
            x = x[each[:, None, None], down[:, :, None], across[:, None]]
        else:
            x = x.narrow(1, (height - rows) // 2, rows).narrow(2, (width - columns) // 2, columns)
        x = x.to(self.normalize.mean.dtype, memory_format=torch.contiguous_format, copy=True)
        return self.normalize(x).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"crop={self.crop}, pad={self.pad}, flip={self.flip}"
