"""darknet's convolution: binary weights, and a penalty on correlated filters."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from torchnerv._compat import convolve, convolves_as_torch, in_backward, padding_sides
from torchnerv.nn.functional import binarize, dot_penalty
from torchnerv.nn.tracing import as_batch, batched_like, leaf_call
from torchnerv.ops.arguments import non_negative, switch

Pair = int | tuple[int, int]


def _recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass for the second time."""
    return not torch.compiler.is_compiling() and in_backward()


class Conv2d(nn.Conv2d):
    """Extends `torch.nn.Conv2d` with binary weights, batch norm, an activation and a penalty.

    With the defaults it is `torch.nn.Conv2d`, whose positional arguments it takes. The order is:
    binarize, convolve, batch norm, bias, activation, penalty.

    Args:
        binary: Whether to convolve with `functional.binarize(weight)`. The optimizer updates the
            real weights, which a forward pass never alters.
        dot: The factor of `functional.dot_penalty` on the output. That is computed in training mode
            within `collect_penalties`, whose total must be added to the loss.
        dot_exact: Whether the penalty's gradient also goes through the norms.
        batch_norm: Whether to add a `BatchNorm2d` as `norm`. Its shift is then the only bias.
        activation: A module that is applied to the output, such as `nn.ReLU()`.

    Shape:
        - input: `[B, in_channels, H, W]`, or without B.
        - output: `[B, out_channels, H_out, W_out]`, with the sizes that `torch.nn.Conv2d` gives.

    Raises:
        TypeError: `activation` is no module, or a switch is neither true nor false.
        ValueError: `dot` is not a finite number from 0 up.

    Example:
        >>> conv = Conv2d(3, 8, 3, padding=1, binary=True, batch_norm=True, activation=nn.ReLU())
        >>> conv(torch.randn(2, 3, 16, 16)).shape
        torch.Size([2, 8, 16, 16])
    """

    norm: nn.BatchNorm2d | None
    activation: nn.Module | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        binary: bool = False,
        dot: float = 0.0,
        dot_exact: bool = False,
        batch_norm: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        if not isinstance(activation, nn.Module | None):
            raise TypeError(f"activation must be a module, like nn.ReLU(), got {activation!r}")
        bias = not switch("batch_norm", batch_norm) and bias
        shape = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(*shape, bias, padding_mode, device, dtype)
        self._as_torchs()
        self.binary, self.dot = switch("binary", binary), non_negative("dot", dot)
        self.dot_exact = switch("dot_exact", dot_exact)
        self.norm = nn.BatchNorm2d(out_channels, device=device, dtype=dtype) if batch_norm else None
        self.activation = activation

    def _as_torchs(self) -> None:
        self.binary, self.dot, self.dot_exact, self._warned = False, 0.0, False, False
        self.norm = self.activation = None
        self._collectors: tuple[collect_penalties, ...] = ()  # on the module, so that it compiles

    @staticmethod
    def adopt(layer: nn.Conv2d) -> "Conv2d":
        """Turn a `torch.nn.Conv2d` into one of these, in place, so that all its users see it.

        Returns:
            The same object, with the same parameters and all of this class's options off.
        """
        adopted: Any = layer
        adopted.__class__ = Conv2d
        adopted._as_torchs()
        return adopted

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output, and hand its penalty to any open `collect_penalties`.

        Raises:
            RuntimeError: The penalty is being collected in training mode with gradients off.
        """
        if (node := leaf_call(self, Conv2d, input)) is not None:
            return node
        if self.norm is None and not self.dot:
            return self._output(input)
        return batched_like(self._output(as_batch(input)), input)

    def _output(self, input: Tensor) -> Tensor:
        weight = binarize(self.weight) if self.binary else self.weight
        same = (self.padding, self.padding_mode) == ("same", "zeros")
        if same and torch.jit.is_tracing() and convolves_as_torch(self):
            # It would become ONNX's `auto_pad`, which ONNX Runtime refuses beside a dilation.
            padded = F.pad(input, padding_sides(self))
            output = F.conv2d(padded, weight, self.bias, self.stride, 0, self.dilation, self.groups)
        else:
            output = convolve(self, input, weight)
        if self.norm is not None:
            output = self.norm(output)
        if self.activation is not None:
            output = self.activation(output)
        if self.dot and isinstance(output, Proxy):
            warnings.warn(
                f"the traced graph leaves out the penalty of dot={self.dot}. To keep it, trace a "
                "model that contains the layer, which must have no hooks or `forward` of its own",
                stacklevel=2,
            )
        elif self.dot and self.training and not _recomputing():
            self._penalize(output)
        return output

    def _penalize(self, output: Tensor) -> None:
        if not self._collectors:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled() and not self._warned:
                self._warned = True
                warnings.warn(
                    f"dot={self.dot} has no effect here: run the model within "
                    "`with collect_penalties(model) as penalties`, and add `penalties.total()` to "
                    "the loss",
                    stacklevel=2,
                )
            return
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "the dot penalty is being collected with gradients off, so it would train nothing. "
                "For activation checkpointing pass use_reentrant=False; to evaluate, call .eval()"
            )
        penalty = self.dot * dot_penalty(output, self.dot_exact)
        for collector in self._collectors:
            collector.found.append(penalty)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_collectors": ()}

    def extra_repr(self) -> str:
        own = {"binary": self.binary, "dot": self.dot, "dot_exact": self.dot_exact}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in own.items() if v)


class collect_penalties:
    """Gathers the dot penalty of each application of a model's `Conv2d` layers in training mode.

    It is a context manager. Each penalty is already multiplied by its layer's `dot`.

    Args:
        model: Any module, which may itself be a `Conv2d`.

    Example:
        >>> model = Conv2d(3, 8, 3, dot=1e-3)
        >>> with collect_penalties(model) as penalties:
        ...     output = model(torch.randn(2, 3, 8, 8))
        >>> loss = output.square().mean() + penalties.total()
        >>> loss.backward()
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, Conv2d)]
        self.found: list[Tensor] = []

    def __enter__(self) -> "collect_penalties":
        self.found = []
        for layer in self._layers:
            layer._collectors = (*layer._collectors, self)
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._layers:
            layer._collectors = layer._collectors[:-1]

    def total(self) -> Tensor:
        """Return the sum of the gathered penalties as a scalar, which is zero if there are none."""
        if not self.found:
            return torch.zeros((), device=self._layers[0].weight.device if self._layers else None)
        return torch.stack([penalty.to(self.found[0].device) for penalty in self.found]).sum()
