"""The operations that fuse, as functions to be tried on extreme values, and a quick way to try."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan

from torchnerv import scan
from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.values import leaf
from torchnerv.compiler.passes.differentiate import differentiate, without_gradient_rules
from torchnerv.compiler.runtime.launch import Launch

aten = torch.ops.aten


def named(owner, names, **options):
    suffix = "".join(f" {key}={value}" for key, value in options.items())
    return {name + suffix: partial(getattr(owner, name), **options) for name in names.split()}


OF_ONE = {
    **named(torch, "neg abs sqrt rsqrt reciprocal exp expm1 exp2 log log1p log2 log10 erf sign"),
    **named(torch, "sin cos tan asin acos atan sinh cosh tanh sigmoid floor ceil round trunc"),
    **named(torch, "nan_to_num isnan isinf isposinf isneginf logical_not"),
    **named(torch, "lgamma digamma asinh acosh atanh logit"),
    **named(torch, "logit", eps=0.25),
    **named(F, "relu relu6 leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink elu"),
    **named(F, "selu celu gelu silu mish softplus logsigmoid softsign"),
    **named(F, "gelu", approximate="tanh"),
    **named(F, "softplus", beta=0.5, threshold=100),
    **named(F, "threshold", threshold=0.5, value=2.0),
    **named(F, "celu", alpha=0.5),
    **named(torch, "clamp", min=-1, max=0.5),
    **{f"x ** {n}": partial(pow, exp=n) for n in (0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.7)},
    **{f"{n} ** x": partial(pow, n) for n in (0, 1, 2, -2)},
    "1 % x": lambda x: torch.ones_like(x) % x,
    "x % 0.1": lambda x: x % 0.1,
    "3 / x": lambda x: 3 / x,
    "x / 3": lambda x: x / 3,
}
OF_TWO = {
    **named(torch, "add sub mul div pow remainder fmod atan2 xlogy logaddexp maximum minimum"),
    **named(torch, "clamp_min clamp_max lt le eq ne logical_and hypot fmax fmin"),
    **named(torch.special, "xlog1py"),
    **named(torch, "add", alpha=0),
    **named(torch, "div", rounding_mode="floor"),
    **named(torch, "div", rounding_mode="trunc"),
    **named(
        F, "mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", reduction="none"
    ),
    **named(aten, "_prelu_kernel"),
    "sigmoid_backward": lambda g, y: aten.sigmoid_backward(g.detach(), y.detach()),
    "tanh_backward": lambda g, y: aten.tanh_backward(g.detach(), y.detach()),
    "threshold_backward": lambda g, x: aten.threshold_backward(g.detach(), x.detach(), 0),
    "heaviside": lambda x, y: x.detach().heaviside(y.detach()),
    "glu": lambda x, y: F.glu(torch.cat([x, y], 1)),
}
OF_THREE = named(torch, "lerp addcmul addcdiv clamp")
ALONG_A_ROW = {
    **named(torch, "sum mean amax amin max min argmax argmin any all var std prod", dim=1),
    **named(torch, "var_mean std_mean logsumexp softmax log_softmax _safe_softmax", dim=1),
    **named(torch, "cumsum cumprod logcumsumexp cummax cummin nansum median", dim=1),
    **{f"norm {p}": partial(torch.linalg.vector_norm, ord=p, dim=1) for p in (1, 2, 3, 1.5, inf)},
    **named(F, "normalize"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
    "group_norm": lambda x: F.group_norm(x, 1),
    "cross_entropy": lambda x: F.cross_entropy(x, (x[:, 0] > 0).long(), reduction="none"),
}


def extremes(dtype, few=False):
    """Values whose squares and cubes overflow or vanish, and those at which functions bend."""
    scale = 1 if dtype == torch.float32 else 8
    sizes = [0, 0.1, 1, 10.0 ** (-25 * scale), 10.0 ** (20 * scale), inf]
    if not few:
        sizes += [0.5, 2, 3, 25, 95, 800, 1e-4, 0.9 * torch.finfo(dtype).max]
        sizes += [10.0 ** (k * scale) for k in (-36, -15, -10, 10, 15)]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), nan], dtype=dtype)


def arguments(name, dtype):
    """Return a function and its arguments, whose rows are all combinations of extreme values."""
    for count, table in enumerate((OF_ONE, OF_TWO, OF_THREE), 1):
        if name in table:
            grid = torch.cartesian_prod(*[extremes(dtype, few=count == 3)] * count)
            return table[name], grid.view(-1, count, 1).unbind(1)
    return ALONG_A_ROW[name], [torch.cartesian_prod(*[extremes(dtype, few=True)] * 3)]


def results_of(function, xs):
    results = function(*xs)
    return [*results] if isinstance(results, tuple) else [results]


def cotangents_of(results, scale):
    return [
        (scale * (1.5 - torch.arange(y[0].numel()))).view_as(y[0]).expand_as(y) for y in results
    ]


def by_autograd(function, xs, scale):
    """Return the results, and the gradients for cotangents of that scale."""
    xs = [x.clone().requires_grad_() for x in xs]
    results = results_of(function, xs)
    if not (scored := [y for y in results if y.requires_grad]):
        return results
    gradients = torch.autograd.grad(scored, xs, cotangents_of(scored, scale))
    return [*(y.detach() for y in results), *gradients]


def fused(function):
    def run(*xs):
        steps = [torch.stack([x.detach(), x.detach(), x]) for x in xs]
        _, ys = scan(lambda _, x: (None, results_of(function, x)), None, steps, backend="fused")
        return tuple(y[-1] for y in ys)

    return run


class Launched(Exception):
    pass


def by_lowered_form(function, xs, scales):
    """The same for each scale, by the loops that the kernels are made of, in torch operations."""

    def intercept(launch, tensors):
        raise Launched(launch, tensors)

    with patch.object(Launch, "forward", intercept), pytest.raises(Launched) as caught:
        by_autograd(fused(function), xs, 1.0)
    (launch, tensors), rows, found = caught.value.args, len(xs[0]), {}
    loop, pairs = launch.program.loop, zip(launch.leaves, tensors, strict=True)
    given = {x: own.detach()[-1] if x.op == "input" else own for x, own in pairs}
    scored = [y for y in loop.results if y in launch.executable.differentiable]
    backward = without_gradient_rules(differentiate(loop, launch.executable.wanted, scored))
    wanted = launch.program.forward.roots[: len(results_of(function, xs))]
    if scored:
        wanted += (
            backward.results[leaf("input_grad", x.attr, x)] for x in given if x.op == "input"
        )
    for scale in scales:
        cotangents = cotangents_of([torch.empty(rows, *y.shape) for y in scored], scale)
        for y, cotangent in zip(scored, cotangents, strict=True):
            given[leaf("cotangent", y.attr, y)] = cotangent.to(y.dtype)
        evaluate(wanted, known := outside_values(wanted, given, launch.numbers, rows, "cpu"), rows)
        found[scale] = [known[value].expand(rows, *value.shape) for value in wanted]
    return found
