"""darknet's Go move predictor."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.models.go_points import (
    AGE,
    CAPTURES,
    KIND_BITS,
    MOST_LIBERTIES,
    OTHER,
    OWN,
    POINTS,
    REMEMBERED,
    SIZE,
)
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.tracing import leaf_function
from torchnerv.utils.arguments import positive

_OCCUPIED = -1e4  # a logit that half precision can hold


def _planes() -> Tensor:
    """For each byte: its kind as one-hot, whose stone it is, its age as one-hot, and captures."""
    byte = torch.arange(256)[:, None]
    kind, age = byte & KIND_BITS, byte % CAPTURES // AGE
    stones = [(kind > OWN) & (kind <= OTHER), kind > OTHER]
    kinds, ages = torch.arange(OTHER + MOST_LIBERTIES + 1), torch.arange(1, REMEMBERED + 1)
    return torch.cat([kind == kinds, *stones, age == ages, byte >= CAPTURES], 1).float()


def _lines() -> Tensor:
    """For each point, whether it is on the first, second, third and fourth line."""
    steps = torch.arange(SIZE).minimum(torch.arange(SIZE).flip(0))
    return (steps.minimum(steps[:, None])[..., None] == torch.arange(4)).float()


def _symmetries(device: torch.device) -> Tensor:
    """`[8, POINTS]`: the point that each of the board's symmetries shows at each point."""
    board = torch.arange(POINTS, device=device).view(SIZE, SIZE)
    return torch.stack([side.rot90(k).flatten() for side in (board, board.t()) for k in range(4)])


@leaf_function
def _points(positions: Tensor) -> Tensor:
    """Check the positions, and return them as `[B, POINTS]`."""
    square = torch.jit.is_tracing() or positions.shape[1:] == (SIZE, SIZE)
    if not square or positions.dtype != torch.uint8:
        raise ValueError(
            f"the positions must be uint8 [B, {SIZE}, {SIZE}], "
            f"got {positions.dtype} {list(positions.shape)}"
        )
    return positions.flatten(1)


@leaf_function
def _features(points: Tensor, planes: Tensor, lines: Tensor) -> Tensor:
    """Return the first layer's input, with its channels last."""
    x = F.embedding(points.view(-1, SIZE, SIZE).int(), planes)
    return torch.cat([x, lines.expand(x.shape[0], -1, -1, -1)], -1).permute(0, 3, 1, 2)


@leaf_function
def _drawn(points: Tensor) -> Tensor:
    """Draw one of the symmetries for each position."""
    drawn = torch.randint(8, points.shape[:1], device=points.device)
    return _symmetries(points.device)[drawn]


class GoNet(nn.Module):
    """Predicts the next move from a position in Go.

    3x3 layers with batch norm and leaky ReLU are followed by a 1x1 layer. In training mode, each
    position is seen under a random one of the eight symmetries, and its logits are turned back.

    Args:
        filters: The number of filters in each 3x3 layer.
        depth: The number of 3x3 layers.
        binary: Whether the 3x3 layers but the first are binary.
        dot: The dot penalty's factor for all 3x3 layers.

    Shape:
        - positions: `[B, 19, 19]` of uint8.
        - logits: `[B, 361]`.

    Example:
        >>> GoNet(filters=8, depth=2)(torch.zeros(2, 19, 19, dtype=torch.uint8)).shape
        torch.Size([2, 361])
    """

    planes: Tensor
    lines: Tensor

    def __init__(
        self, filters: int = 256, depth: int = 5, binary: bool = False, dot: float = 0.0
    ) -> None:
        super().__init__()
        self.register_buffer("planes", _planes(), persistent=False)
        self.register_buffer("lines", _lines(), persistent=False)
        self.layers = nn.Sequential(
            *(
                Conv2d(
                    filters if i else self.planes.shape[-1] + self.lines.shape[-1],
                    positive("filters", filters),
                    3,
                    padding=1,
                    binary=i > 0 and binary,
                    dot=dot,
                    batch_norm=True,
                    activation=nn.LeakyReLU(0.1, inplace=True),
                )
                for i in range(positive("depth", depth))
            ),
            Conv2d(filters, 1, 1, bias=False),
        )

    @property
    def symmetries(self) -> Tensor:
        """The point that each of the board's symmetries shows at each point, as `[8, 361]`.

        They are no buffer, because weight averaging would round some of these indices down.
        """
        return _symmetries(self.planes.device)

    def _logits(self, points: Tensor) -> Tensor:
        x = _features(points, self.planes, self.lines)
        x = x.to(next(self.parameters()).dtype)  # a loaded model's buffers have stayed float32
        kinds = points.int() % (KIND_BITS + 1)  # the TorchScript exporter to ONNX has no `&`
        return self.layers(x).flatten(1).masked_fill(kinds > OWN, _OCCUPIED)

    def _under(self, points: Tensor, symmetries: Tensor) -> Tensor:
        logits = self._logits(points.gather(1, symmetries))
        return torch.empty_like(logits).scatter(1, symmetries, logits)

    def forward(self, positions: Tensor) -> Tensor:
        """Return a logit for each point of the board.

        Raises:
            ValueError: The positions are not uint8 `[B, 19, 19]`.
        """
        points = _points(positions)
        if not self.training:
            return self._logits(points)
        return self._under(points, _drawn(points))

    def averaged(self, position: Tensor) -> Tensor:
        """Return one position's probabilities `[361]`, as the mean over the eight symmetries."""
        return self._under(position.flatten().expand(8, -1), self.symmetries).softmax(1).mean(0)
