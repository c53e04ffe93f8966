"""Whatever holds a user's function is called with the converted one, and is itself unchanged."""

import sys
from functools import partial
from types import FunctionType

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchnerv.autofuse.callees import converted

RAN = []


def convert(function):
    """Stands for the conversion, and marks the name of the code."""
    if function.__globals__ is not globals():
        return function
    code = function.__code__.replace(co_name=f"converted {function.__name__}")
    return FunctionType(code, globals(), None, function.__defaults__, function.__closure__)


def note():
    RAN.append(sys._getframe(1).f_code.co_name)


def run(callee, *args, **kwargs):
    RAN.clear()
    return converted(callee, convert)(*args, **kwargs)


def double(x, by=2):
    note()
    return x * by


class Holder:
    def __call__(self, x):
        note()
        return x * 2

    method, static = __call__, staticmethod(double)
    of_class = classmethod(__call__)


class Doubler(nn.Module):
    forward = Holder.__call__


class Called(nn.Module):
    __call__ = Holder.__call__


@pytest.mark.parametrize(
    "callee",
    [
        *(double, Holder(), Holder().method, Holder.static, Holder.of_class, Doubler(), Called()),
        partial(partial(double), by=2),
        torch.no_grad()(double),
        torch.inference_mode()(torch.autocast("cpu")(double)),
        torch.compiler.disable(double),
        torch.profiler.record_function("double")(double),
    ],
    ids=lambda callee: type(callee).__name__,
)
def test_the_converted_function_runs(callee):
    x = torch.ones(1, requires_grad=True)
    result = run(callee, x)
    assert [name.split()[0] for name in RAN] == ["converted"]
    expected = callee(x)
    assert "converted" not in RAN[1]
    assert (result, result.requires_grad) == (expected, expected.requires_grad)


def test_what_is_not_the_users_stays():
    compiled = torch.compile(double, backend="eager")
    for callee in (len, torch.relu, nn.functional.relu, Holder, torch.ops.aten.add, compiled, 3):
        assert converted(callee, convert) is callee


def test_a_modules_hooks_run():
    module = Doubler()
    module.register_forward_hook(lambda _, args, output: output + 1)
    assert run(module, 1) == 3
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: args[0] + 1):
        assert run(Doubler(), 1) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_is_converted_both_times(reentrant):
    x = torch.ones(1, requires_grad=True)
    run(checkpoint, double, x, x, use_reentrant=reentrant).backward()
    assert (x.grad, RAN) == (2, ["converted double"] * 2)


def powers(x, count):
    for _ in range(count):
        x = x * 2
    return x


class Looped(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, count):
        note()
        ctx.count = count
        return x * 2**count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        note()
        return powers(grad, ctx.count), None


class WithSetup(Looped):
    @staticmethod
    def forward(x, count=3):
        note()
        return powers(x, count)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.count = inputs[1]


@torch.library.custom_op("torchnerv_tests::looped", mutates_args=())
def looped(x: Tensor, count: int = 3) -> Tensor:
    note()
    return powers(x, count)


looped.register_autograd(Looped.backward, setup_context=WithSetup.setup_context)

LIBRARY = torch.library.Library("torchnerv_tests", "FRAGMENT")


def raised(x, count=3):
    note()
    return powers(x, count)


def implemented(name, kernel, key):
    LIBRARY.define(f"{name}(Tensor x, int count=3) -> Tensor")
    LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.torchnerv_tests, name)


by_impl = implemented("by_impl", raised, "CPU")
torch.library.register_autograd(
    by_impl.default, Looped.backward, setup_context=WithSetup.setup_context
)


@pytest.mark.parametrize(
    "callee",
    [
        lambda x: run(Looped.apply, x, 3),
        lambda x: run(WithSetup.apply, x),
        lambda x: run(looped, x, count=3),
        lambda x: run(torch.ops.torchnerv_tests.looped, x, 3),
        lambda x: run(torch.ops.torchnerv_tests.looped.default, x, 3),
        lambda x: run(by_impl, x),
    ],
)
def test_both_passes_of_an_operator_with_a_loop_are_converted(callee):
    x = torch.ones(1, requires_grad=True)
    (y := callee(x)).backward()
    assert (y, x.grad) == (8, 8)
    assert [name.split()[0] for name in RAN] == ["converted"] * 2
    RAN.clear()
    (Looped.apply(x, 1) + looped(x)).backward()
    assert sorted(RAN) == ["backward", "backward", "forward", "looped"]


def test_an_operator_runs_the_kernel_that_is_registered_for_it():
    x = torch.ones(1, requires_grad=True)
    composite = implemented("composite", raised, "CompositeImplicitAutograd")
    assert (run(composite, x, count=2), RAN) == (4, ["converted raised"])
    assert torch.autograd.grad(run(composite, x), x) == (8,)
    LIBRARY.impl("composite", double, "CPU")
    assert (run(composite, x.detach()), RAN) == (2, ["double"])

    bound = implemented("bound", partial(raised, count=1), "CPU")
    assert (run(bound, x.detach()), RAN) == (2, ["raised"])

    replaced = torch.library.custom_op(
        "torchnerv_tests::replaced", looped._init_fn, mutates_args=()
    )
    assert run(replaced, x) == 8
    LIBRARY.impl("replaced", double, "CPU")
    assert run(replaced, x) == 2


def test_an_operator_that_writes_to_its_argument():
    @torch.library.custom_op("torchnerv_tests::sum_", mutates_args=["x"], device_types="cpu")
    def sum_(x: Tensor) -> None:
        note()
        for t in range(1, len(x)):
            x[t] += x[t - 1]

    run(sum_, x := torch.ones(3))
    assert (x.tolist(), RAN) == ([1, 2, 3], ["converted sum_"])


def test_a_function_without_a_loop_stays():
    class Plain(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: double(x))

    apply = Plain.apply
    assert converted(apply, convert) is apply


def test_type_still_makes_classes():
    made = run(type, "Made", (), {"size": 1})
    assert (made.__module__, made.size, run(type, 1)) == (__name__, 1, int)
