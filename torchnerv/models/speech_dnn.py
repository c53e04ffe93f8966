"""A frame classifier made of linear layers."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from torchnerv.nn.linear import Linear
from torchnerv.nn.normalize import Denormalize, Normalize
from torchnerv.utils.arguments import positive, switch

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
}


class SpeechDNN(nn.Module):
    """Classifies a frame of speech from its features and those of its neighbours.

    The features are normalised, and each hidden layer is linear, batch norm, activation, dropout.

    Args:
        input_size: The number of features in a frame.
        output_size: The number of classes.
        frames: The number of frames in the input, which are one frame and its context.
        hidden_sizes: The width of each hidden layer.
        activation: `"relu"`, `"gelu"`, `"sigmoid"`, `"tanh"` or `"hardtanh"`.
        dropout: The probability of dropout after each hidden layer.
        batch_norm: Whether the hidden layers have batch norm, which replaces their bias.
        denormalize: Whether it ends in a `Denormalize`. For a regression, training adds one.
        binary: Whether the hidden layers have binary weights. The output layer stays in float.
        binary_input: Whether the hidden layers after the first take the signs of their input. They
            learn best with `batch_norm` and `"hardtanh"`, and not at all after a sigmoid.

    Shape:
        - input: `[..., frames, input_size]`.
        - output: `[..., output_size]`.

    Raises:
        ValueError: The activation is unknown, a size is under 1, or `binary_input` has no second
            hidden layer to apply to.

    Example:
        >>> SpeechDNN(40, 10, frames=11, hidden_sizes=[32])(torch.randn(4, 11, 40)).shape
        torch.Size([4, 10])
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        frames: int = 11,
        hidden_sizes: Sequence[int] = (512, 512),
        activation: str = "relu",
        dropout: float = 0.0,
        batch_norm: bool = False,
        denormalize: bool = False,
        binary: bool = False,
        binary_input: bool = False,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation is one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
        if not isinstance(hidden_sizes, Sequence):
            raise TypeError(f"hidden_sizes is a list, like [512,512], got {hidden_sizes!r}")
        binary, binary_input = switch("binary", binary), switch("binary_input", binary_input)
        if binary_input and len(hidden_sizes) < 2:
            raise ValueError(
                "binary_input needs two hidden layers or more, since the first takes the features "
                f"as they are, but hidden_sizes is {list(hidden_sizes)}"
            )
        self.normalize, self.hidden = Normalize(input_size), nn.Sequential()
        self.frames, width = positive("frames", frames), frames * input_size
        for size in hidden_sizes:
            sizes = width, (width := positive("a hidden size", size))
            signs = binary_input and len(self.hidden) > 0
            kind = (
                partial(Linear, binary=binary, binary_input=signs) if binary or signs else nn.Linear
            )
            linear = kind(*sizes, bias=not batch_norm)
            norm = nn.BatchNorm1d(size) if batch_norm else nn.Identity()
            layer = nn.Sequential(linear, norm, _ACTIVATIONS[activation](), nn.Dropout(dropout))
            self.hidden.append(layer)
        self.output: nn.Module = nn.Linear(width, positive("output_size", output_size))
        if denormalize:
            self.output = nn.Sequential(self.output, Denormalize(output_size))

    def forward(self, spliced: Tensor) -> Tensor:
        """Return the logits of the classes, or a regression's values.

        Raises:
            ValueError: The input's shape does not end in `[frames, input_size]`.
        """
        if spliced.shape[-2:] != (shape := (self.frames, len(self.normalize.mean))):
            raise ValueError(f"the input must end in {list(shape)}, got {list(spliced.shape)}")
        rows = self.normalize(spliced).reshape(-1, shape[0] * shape[1])
        outputs = self.output(self.hidden(rows))
        return outputs.view(*spliced.shape[:-2], outputs.shape[-1])
