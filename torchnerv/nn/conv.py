"""Convolutions with binary weights and inputs, and darknet's penalty on correlated filters."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from torchnerv._compat.modes import in_backward
from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.functional import dot_penalty
from torchnerv.nn.tracing import as_batch, batched_like, leaf_call, leaf_function
from torchnerv.ops.penalty.missing import is_stored_graph, untrainable
from torchnerv.utils.arguments import non_negative, switch

Pair = int | tuple[int, int]


def _recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass for the second time."""
    return not torch.compiler.is_compiling() and in_backward()


class Conv1d(BinaryLayer, nn.Conv1d):
    """Extends `torch.nn.Conv1d` with binary weights and inputs, batch norm and an activation.

    With the defaults it is `torch.nn.Conv1d`, whose positional arguments it takes. The options mean
    what they mean for `Conv2d`.

    Args:
        binary: Whether to convolve with `functional.binarize(weight)`.
        binary_input: Whether to convolve `functional.binarize_input(input)`.
        batch_norm: Whether to add a `BatchNorm1d` as `norm`. Its shift is then the only bias.
        activation: A module that is applied to the output, such as `nn.ReLU()`.

    Shape:
        - input: `[B, in_channels, L]`, or without B.
        - output: `[B, out_channels, L_out]`, with the length that `torch.nn.Conv1d` gives.

    Raises:
        TypeError: `activation` is no module, or a switch is neither true nor false.

    Example:
        >>> conv = Conv1d(16, 8, 5, binary=True, binary_input=True, batch_norm=True)
        >>> conv(torch.randn(2, 16, 20)).shape
        torch.Size([2, 8, 16])
    """

    _spatial_axes = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int],
        stride: int | tuple[int] = 1,
        padding: int | tuple[int] | str = 0,
        dilation: int | tuple[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        binary: bool = False,
        binary_input: bool = False,
        batch_norm: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        bias = not switch("batch_norm", batch_norm) and bias
        shape = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(*shape, bias, padding_mode, device, dtype)
        self._set_options(binary, binary_input, batch_norm, activation)

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output, after its batch norm and its activation if it has them."""
        if (node := leaf_call(self, Conv1d, input)) is not None:
            return node
        if self.norm is None:
            return self._output(input, self.weight)
        return batched_like(self._output(as_batch(input, 1), self.weight), input, 1)


class Conv2d(BinaryLayer, nn.Conv2d):
    """Extends `torch.nn.Conv2d` with binary weights and inputs, batch norm, activation and penalty.

    With the defaults it is `torch.nn.Conv2d`, whose positional arguments it takes. The order is:
    binarize, convolve, batch norm, bias, activation, penalty.

    Args:
        binary: Whether to convolve with `functional.binarize(weight)`. The optimizer updates the
            real weights, which a forward pass never alters.
        binary_input: Whether to convolve `functional.binarize_input(input)`. The signs are taken
            before the padding, so padded zeros stay zeros. Training warns if the input has one
            sign throughout.
        dot: The factor of `functional.dot_penalty` on the output. That is computed in training mode
            within `collect_penalties`, whose total must be added to the loss. Without that, the
            backward pass of a call in training mode raises a `UserError`.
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

    OPTIONS: ClassVar[dict[str, Any]] = BinaryLayer.OPTIONS | {"dot": 0.0, "dot_exact": False}
    _spatial_axes = 2

    _collectors: tuple["collect_penalties", ...]  # on the module, so that it compiles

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
        binary_input: bool = False,
        dot: float = 0.0,
        dot_exact: bool = False,
        batch_norm: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        bias = not switch("batch_norm", batch_norm) and bias
        shape = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(*shape, bias, padding_mode, device, dtype)
        self._set_options(binary, binary_input, batch_norm, activation)
        self.dot, self.dot_exact = non_negative("dot", dot), switch("dot_exact", dot_exact)

    def _transient_state(self) -> dict[str, Any]:
        return super()._transient_state() | {"_collectors": ()}

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output, and hand its penalty to any open `collect_penalties`.

        Raises:
            RuntimeError: The penalty is being collected in training mode with gradients off.
        """
        if (node := leaf_call(self, Conv2d, input)) is not None:
            return node
        if self.norm is None and not self.dot:
            return self._output(input, self.weight)
        return batched_like(self._penalized_output(as_batch(input)), input)

    def _penalized_output(self, input: Tensor) -> Tensor:
        weight = self.weight
        # A guard on the weight lets a gradient for the input alone pass, which trains nothing.
        is_guarded = bool(self.dot) and self.training and self._guards_weight(weight)
        output = self._output(input, untrainable(weight, self.dot) if is_guarded else weight)
        if not self.dot or is_guarded:
            return output
        if isinstance(output, Proxy) and getattr(tracer := output.tracer, "root", None) is self:
            # The traced module takes this one's place, and is no layer that could be collected.
            return _as_root(output, self.dot, tracer.create_proxy("get_attr", "training", (), {}))
        return _penalized(self, output)

    def _guards_weight(self, weight: Tensor) -> bool:
        if isinstance(weight, Proxy) or is_stored_graph():  # whose weights may be frozen later
            return False
        return torch.is_grad_enabled() and weight.requires_grad and not self._open_collectors()

    def _open_collectors(self) -> list["collect_penalties"]:
        """Return those that get this application's penalty.

        A graph cannot reach one that was opened outside of it.
        """
        if _recomputing():
            return []
        return [own for own in self._collectors if own.is_in_graph or not is_stored_graph()]


@leaf_function
def _penalized(layer: Conv2d, output: Tensor) -> Tensor:
    """Return a layer's output, and hand its penalty to the collectors."""
    if not (layer.dot and layer.training):
        return output
    if not (collectors := layer._open_collectors()):
        return untrainable(output, layer.dot)
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "the dot penalty is being collected with gradients off, so it would train nothing. "
            "For activation checkpointing pass use_reentrant=False; to evaluate, call .eval()"
        )
    penalty = layer.dot * dot_penalty(output, layer.dot_exact)
    for collector in collectors:
        collector.found.append(penalty)
    return output


@leaf_function
def _as_root(output: Tensor, dot: float, training: bool) -> Tensor:
    return untrainable(output, dot, in_graph=True) if training else output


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
        self.is_in_graph = False

    def __enter__(self) -> "collect_penalties":
        self.found, self.is_in_graph = [], is_stored_graph()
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
