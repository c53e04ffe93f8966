"""The one table of the operations that a fused step may use.

Work on parameters alone needs no entry, since PyTorch does it outside the kernel.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torchnerv._compat import TO_COPY, decomposition, is_composite
from torchnerv.ops.fused import rewrites
from torchnerv.ops.fused.rewrites import times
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


def _each(rule: Any, names: str) -> dict[Any, Any]:
    return {getattr(aten, name): rule for name in names.split()}


def _namesakes(names: str) -> dict[Any, Any]:
    return {getattr(aten, name): Elementwise(partial(apply, name)) for name in names.split()}


OPERATIONS: dict[Any, Any] = {
    # Products with parameters
    aten.mm: PRODUCT,
    aten.addmm: Rewritten(rewrites.addmm),
    aten.mv: Rewritten(lambda a, b: a.mm(b[:, None])[:, 0]),
    # Arithmetic
    aten.add: Elementwise(lambda x, y, alpha=1: x + times(y, alpha)),
    aten.sub: Elementwise(lambda x, y, alpha=1: x - times(y, alpha)),
    aten.rsub: Elementwise(lambda x, y, alpha=1: y - times(x, alpha)),
    aten.mul: Elementwise(lambda x, y: x * y),
    aten.div: Elementwise(_divide),
    aten.neg: Elementwise(lambda x: x * -1),
    aten.reciprocal: Elementwise(lambda x: 1 / x),
    aten.rsqrt: Elementwise(lambda x: 1 / _sqrt(x)),
    aten.pow: Elementwise(_power),
    aten.addcmul: Elementwise(lambda x, a, b, value=1: x + times(a * b, value)),
    aten.addcdiv: Elementwise(lambda x, a, b, value=1: x + times(a / b, value)),
    aten.lerp: Elementwise(lambda a, b, weight: a + weight * (b - a)),
    TO_COPY: Elementwise(lambda x, **_: x),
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
    aten.constant_pad_nd: Rewritten(rewrites.padded),
    # Reductions over features
    aten.sum: Reduction("total"),
    aten.amax: Reduction("largest"),
    aten.amin: Rewritten(lambda x, *args: -aten.amax(-x, *args)),
    aten.mean: Rewritten(rewrites.average),
    aten.var_mean: Rewritten(rewrites.var_mean),
    aten.var: Rewritten(lambda *args, **options: rewrites.var_mean(*args, **options)[0]),
    aten.std: Rewritten(lambda *args, **options: rewrites.var_mean(*args, **options)[0].sqrt()),
    aten.native_layer_norm: Rewritten(rewrites.layer_norm),
    aten.native_layer_norm_backward: Rewritten(rewrites.layer_norm_backward),
    aten.linalg_vector_norm: Rewritten(rewrites.norm),
    **_each(
        Rewritten(),
        """native_batch_norm native_batch_norm_backward
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp""",
    ),
    # Constants
    aten.full: FULL,
    aten.new_full: Rewritten(rewrites.full),
    **_each(Rewritten(partial(rewrites.full, value=0)), "new_zeros new_empty"),
    aten.new_empty_strided: Rewritten(rewrites.new_strided),
    aten.new_ones: Rewritten(partial(rewrites.full, value=1)),
    **_each(Rewritten(rewrites.filled), "full_like fill"),
    aten.copy: Rewritten(lambda x, source, *_: rewrites.filled(x, source)),
    **_each(Rewritten(partial(rewrites.filled, value=0)), "zeros_like empty_like zero"),
    aten.ones_like: Rewritten(partial(rewrites.filled, value=1)),
    **_each(Rewritten(partial(rewrites.new, 0)), "zeros empty"),
    aten.ones: Rewritten(partial(rewrites.new, 1)),
    aten.scalar_tensor: Rewritten(partial(rewrites.new, size=())),
}


def rule_of(op: Any) -> Any:
    return OPERATIONS.get(getattr(op, "overloadpacket", None))


def rewriting(op: Any) -> Callable[..., Any] | None:
    """What computes `op` from other operations, if PyTorch defines it so or the table says so."""
    if (rule := rule_of(op)) == Rewritten():
        return decomposition(op)
    if is_composite(op):
        return op.decompose
    return rule.function if isinstance(rule, Rewritten) else None
