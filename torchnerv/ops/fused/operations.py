"""The one table of the operations that a fused step may use.

Work on parameters alone needs no entry, since PyTorch does it outside the kernel.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from torchnerv.ops.fused.values import Value, apply

aten = torch.ops.aten


class Elementwise(NamedTuple):
    """`formula` takes the operation's arguments, with a `Value` for each tensor."""

    formula: Callable[..., Value]


class Reduction(NamedTuple):
    op: str


class Rewritten(NamedTuple):
    """As other operations of the table: by `function`, or else by PyTorch's decomposition."""

    function: Callable[..., Any] | None = None


MOVE, PRODUCT, FULL = "only moves elements", "a matrix product", "one number throughout"

_less, _at_most = partial(apply, "less"), partial(apply, "at_most")
_equal, _unequal = partial(apply, "equal"), partial(apply, "unequal")
_where, _maximum = partial(apply, "where"), partial(apply, "maximum")
_sqrt, _minimum = partial(apply, "sqrt"), partial(apply, "minimum")


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    return x / y if rounding_mode is None else NotImplemented


def _power(x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or abs(exponent) not in (0, 0.5, 1, 2, 3, 4):
        return apply("power", x, exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return _sqrt(x) if exponent == 0.5 else math.prod([x] * int(exponent), start=x.pool.of(1))


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _logaddexp(x: Value, y: Value) -> Value:
    gap = _where(_equal(x, y), 0, apply("abs", x - y))  # also for equal infinities
    return _maximum(x, y) + apply("log1p", apply("exp", 0 - gap))


def _full(like: Tensor, size: Sequence[int], value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return aten.full(size, value, dtype=dtype or like.dtype, device="cpu")


def _filled(x: Tensor, value: Any, **options: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(x.dtype).expand(x.shape)
    return _full(x, x.shape, value, **options)


def _new(value: Any, size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
    return aten.full(size, value, dtype=dtype or torch.get_default_dtype(), device="cpu")


def _new_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    zeros = _full(x, size, 0, **options)
    return zeros if zeros.stride() == tuple(stride) else NotImplemented


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for axis, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        shapes = ((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after))
        left, right = (_full(x, shape, value) for shape in shapes)
        x = torch.cat([left, kept, right], axis)
    return x


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    total = x.sum(dim, keepdim, **options)
    return total / (x.numel() // total.numel())


def _var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, True)
    squares = (x - mean).square().sum(dim, keepdim)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    return squares / max(count, 0), mean.view(squares.shape)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if not 0 < order < math.inf:
        return NotImplemented
    return (x if order == 2 else x.abs()).pow(order).sum(dim, keepdim).pow(1 / order)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _times(a @ b, alpha) + _times(bias, beta)


def _each(rule: Any, names: str) -> dict[Any, Any]:
    return {getattr(aten, name): rule for name in names.split()}


def _namesakes(names: str) -> dict[Any, Any]:
    return {getattr(aten, name): Elementwise(partial(apply, name)) for name in names.split()}


OPERATIONS: dict[Any, Any] = {
    # Products with parameters
    aten.mm: PRODUCT,
    aten.addmm: Rewritten(_addmm),
    aten.mv: Rewritten(lambda a, b: (a @ b[:, None])[:, 0]),
    # Arithmetic
    aten.add: Elementwise(lambda x, y, alpha=1: x + _times(y, alpha)),
    aten.sub: Elementwise(lambda x, y, alpha=1: x - _times(y, alpha)),
    aten.rsub: Elementwise(lambda x, y, alpha=1: y - _times(x, alpha)),
    aten.mul: Elementwise(lambda x, y: x * y),
    aten.div: Elementwise(_divide),
    aten.neg: Elementwise(lambda x: x * -1),
    aten.reciprocal: Elementwise(lambda x: 1 / x),
    aten.rsqrt: Elementwise(lambda x: 1 / _sqrt(x)),
    aten.pow: Elementwise(_power),
    aten.addcmul: Elementwise(lambda x, a, b, value=1: x + _times(a * b, value)),
    aten.addcdiv: Elementwise(lambda x, a, b, value=1: x + _times(a / b, value)),
    aten.lerp: Elementwise(lambda a, b, weight: a + weight * (b - a)),
    aten._to_copy: Elementwise(lambda x, **_: x),
    **_namesakes("abs sqrt exp expm1 log log1p erf atan sin cos floor ceil round"),
    aten.exp2: Elementwise(lambda x: apply("exp", x * math.log(2))),
    aten.log2: Elementwise(lambda x: apply("log", x) / math.log(2)),
    aten.tan: Elementwise(lambda x: apply("sin", x) / apply("cos", x)),
    aten.sinh: Elementwise(lambda x: (apply("expm1", x) - apply("expm1", 0 - x)) / 2),
    aten.cosh: Elementwise(lambda x: (apply("exp", x) + apply("exp", 0 - x)) / 2),
    aten.trunc: Elementwise(lambda x: _where(x < 0, apply("ceil", x), apply("floor", x))),
    aten.logaddexp: Elementwise(_logaddexp),
    # Activations
    **_namesakes("tanh sigmoid"),
    aten.hardshrink: Elementwise(lambda x, limit=0.5: _where(apply("abs", x) <= limit, 0, x)),
    aten.softshrink: Elementwise(lambda x, limit=0.5: x - _clamp(x, -limit, limit)),
    **_each(
        Elementwise(lambda g, x, limit: _where(apply("abs", x) <= limit, 0, g)),
        "hardshrink_backward softshrink_backward",
    ),
    aten.relu: Elementwise(lambda x: _maximum(x, 0)),
    aten.hardtanh: Elementwise(lambda x, low=-1, high=1: _clamp(x, low, high)),
    aten.threshold: Elementwise(lambda x, limit, value: _where(x <= limit, value, x)),
    aten.elu: Elementwise(
        lambda x, alpha=1, scale=1, input_scale=1: (
            _where(x > 0, x, apply("expm1", x * input_scale) * alpha) * scale
        )
    ),
    # PyTorch's slope is a sixth in float32, whatever the dtype.
    aten.hardsigmoid_backward: Elementwise(
        lambda g, x: _where(apply("abs", x) < 3, g * 0.1666666716337204, 0)
    ),
    aten.celu: Rewritten(lambda x, alpha=1: aten.elu(x, alpha, 1, 1 / alpha)),
    **_each(
        Rewritten(),
        """sigmoid_backward tanh_backward threshold_backward hardtanh_backward elu_backward
        leaky_relu leaky_relu_backward _prelu_kernel _prelu_kernel_backward gelu gelu_backward
        silu silu_backward mish mish_backward softplus softplus_backward glu glu_backward
        hardsigmoid hardswish hardswish_backward
        log_sigmoid_forward log_sigmoid_backward""",
    ),
    # Comparisons and choices
    aten.lt: Elementwise(_less),
    aten.le: Elementwise(_at_most),
    aten.gt: Elementwise(lambda x, y: _less(y, x)),
    aten.ge: Elementwise(lambda x, y: _at_most(y, x)),
    aten.eq: Elementwise(_equal),
    aten.ne: Elementwise(_unequal),
    aten.isnan: Elementwise(lambda x: _unequal(x, x)),
    aten.where: Elementwise(_where),
    aten.masked_fill: Elementwise(lambda x, mask, value: _where(mask, value, x)),
    aten.maximum: Elementwise(_maximum),
    aten.minimum: Elementwise(_minimum),
    aten.clamp: Elementwise(_clamp),
    aten.clamp_min: Elementwise(_maximum),
    aten.clamp_max: Elementwise(_minimum),
    **_each(Elementwise(lambda x: (x > 0) - (x < 0)), "sign sgn"),
    **_each(Elementwise(lambda x, y: _where(x, y, 0)), "logical_and bitwise_and"),
    **_each(Elementwise(lambda x, y: _where(x, 1, y)), "logical_or bitwise_or"),
    **_each(Elementwise(lambda x, y: _unequal(x, 0) - _unequal(y, 0)), "logical_xor bitwise_xor"),
    **_each(Elementwise(lambda x: _equal(x, 0)), "logical_not bitwise_not"),
    # Concatenation, slices and shapes
    **_each(
        MOVE,
        """cat stack slice select split split_with_sizes unsafe_split unsafe_split_with_sizes unbind
        slice_scatter select_scatter view _unsafe_view squeeze unsqueeze expand repeat t transpose
        permute roll flip clone detach alias as_strided as_strided_scatter""",
    ),
    **_each(Rewritten(), "slice_backward select_backward"),
    aten.constant_pad_nd: Rewritten(_pad),
    # Reductions over features
    aten.sum: Reduction("total"),
    aten.amax: Reduction("largest"),
    aten.amin: Rewritten(lambda x, *args: -aten.amax(-x, *args)),
    aten.mean: Rewritten(_mean),
    aten.var_mean: Rewritten(_var_mean),
    aten.var: Rewritten(lambda *args, **options: _var_mean(*args, **options)[0]),
    aten.std: Rewritten(lambda *args, **options: _var_mean(*args, **options)[0].sqrt()),
    aten.linalg_vector_norm: Rewritten(_norm),
    **_each(
        Rewritten(),
        """native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp""",
    ),
    # Constants
    aten.full: FULL,
    aten.new_full: Rewritten(_full),
    **_each(Rewritten(partial(_full, value=0)), "new_zeros new_empty"),
    aten.new_empty_strided: Rewritten(_new_strided),
    aten.new_ones: Rewritten(partial(_full, value=1)),
    **_each(Rewritten(_filled), "full_like fill"),
    aten.copy: Rewritten(lambda x, source, *_: _filled(x, source)),
    **_each(Rewritten(partial(_filled, value=0)), "zeros_like empty_like zero"),
    aten.ones_like: Rewritten(partial(_filled, value=1)),
    **_each(Rewritten(partial(_new, 0)), "zeros empty"),
    aten.ones: Rewritten(partial(_new, 1)),
    aten.scalar_tensor: Rewritten(partial(_new, size=())),
}


def rule_of(op: Any) -> Any:
    return OPERATIONS.get(getattr(op, "overloadpacket", None))


def rewriting(op: Any) -> Callable[..., Any] | None:
    """What computes `op` from other operations, if PyTorch defines it so or the table says so."""
    if (rule := rule_of(op)) == Rewritten():
        return decomposition_table.get(op)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        return op.decompose
    return rule.function if isinstance(rule, Rewritten) else None
