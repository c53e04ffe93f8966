"""`fuse` on functions and methods, its errors and its warning, and `fusion_report`."""

import pickle
import traceback
import warnings
from functools import partial

import cloudpickle
import pytest
import torch
from torch import nn

from tests.autofuse import models
from tests.autofuse.models import STEPS, Leaky, frames, fused_in, leaky
from torchnerv import fuse, fusion_report
from torchnerv.errors import FusionWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")

LEAK = torch.tensor([0.1, 0.5, 0.9])


@fuse
def decorated(x, /, leak=LEAK, *more, scale=1, **options):
    """Its own words."""
    return leaky(x, leak) * scale + sum(more) + sum(options.values())


class Decorated(nn.Module):
    @fuse(backend="fused")
    def forward(self, x):
        return leaky(x, LEAK)

    @fuse
    @staticmethod
    def static(x):
        return leaky(x, LEAK)

    @classmethod
    @fuse()
    def of_class(cls, x):
        return leaky(x, LEAK)

    def plain(self, x):
        return leaky(x, LEAK)


@pytest.mark.parametrize(
    "target",
    [
        *(decorated, Decorated(), Decorated().forward, Decorated.static, Decorated.of_class),
        fuse(Decorated().plain),
        fuse(partial(leaky, leak=LEAK)),
        fuse(torch.no_grad()(lambda x: leaky(x, LEAK))),
    ],
)
def test_functions_and_methods(target):
    torch.testing.assert_close(target(x := frames()), leaky(x, LEAK))
    assert set(fused_in(target)) == {"leaky"}


def test_a_fused_function_is_like_the_original():
    x = frames()
    torch.testing.assert_close(decorated(x, -LEAK, 1, 2, scale=3, x=4), 3 * leaky(x, -LEAK) + 7)
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its own words.")
    assert pickle.loads(pickle.dumps(decorated)) is fuse(decorated) is decorated
    assert fuse(fuse(leaky), "stepped") is leaky
    with pytest.raises(TypeError, match=r"decorated\(\) missing 1 required positional argument"):
        decorated()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fuse(Leaky), TypeError, r"not a class: use fuse\(Leaky\(...\)\)"),
        (lambda: fuse(None), TypeError, "a module, a function or a method, got NoneType"),
        (lambda: fuse([Leaky()]), TypeError, "got list"),
        (lambda: fuse(torch.jit.script(nn.Tanh())), TypeError, "TorchScript has no Python"),
        (lambda: fuse("cpu"), TypeError, r"use fuse\(backend='cpu'\)"),
        (lambda: fuse(Leaky(), "quick"), UserError, "backend must be one of .*, got 'quick'"),
        (lambda: fuse(backend=None), UserError, "backend must be one of"),
        (lambda: fusion_report(leaky), UserError, "this function is not fused"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Flat(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.dim() == 1 else torch.stack([self(row) for row in x])


@pytest.mark.parametrize(
    "make", [lambda: Flat(3, 3), lambda: nn.Sequential(Flat(3, 3), Flat(3, 3)), lambda: torch.relu]
)
def test_one_warning_if_nothing_fuses(make):
    model = fuse(make())
    with pytest.raises((AttributeError, TypeError)):
        model(None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            model(torch.ones(2, 3))
    (warning,) = caught
    assert (warning.category, warning.filename) == (FusionWarning, __file__)
    assert "fusion_report" in str(warning.message)


def test_no_warning_before_the_whole_model_has_run():
    model = fuse(nn.Sequential(Flat(3, 3), Leaky()))
    model[0](torch.ones(3))
    model(frames())
    assert fused_in(model) == ["forward"]


def test_a_function_that_is_fused_apart_counts_for_its_caller():
    inner = fuse(leaky, "fused")
    outer = fuse(lambda x: inner(x, LEAK))
    outer(frames())
    assert fused_in(outer) == fused_in(inner) == ["leaky"]


def test_cloudpickle_takes_a_fused_function():
    function, x = fuse(lambda x: leaky(x, LEAK)), frames()
    expected = function(x)
    torch.testing.assert_close(pickle.loads(cloudpickle.dumps(function))(x), expected)


def test_a_comprehension_that_is_unpacked_is_no_loop_but_its_callees_fuse():
    def model(x):
        first, second = [leaky(part, LEAK) for part in (x, -x)]
        return first * second

    function, x = fuse(model), frames()
    torch.testing.assert_close(function(x), model(x))
    assert (fused_in(function), fusion_report(function).count("\n")) == (["leaky"], 0)


def test_the_report():
    exec("def unread(x):\n    for _ in range(2):\n        x = -x\n    return x", names := {})
    unread = names["unread"]

    def model(x):
        for _ in range(3):
            x = unread(x)
        return leaky(x, LEAK)

    fused = fuse(model)
    assert fusion_report(fused) == "no loop has run"
    fused(frames())
    long, short, missing = fusion_report(fused).splitlines()
    line = leaky.__code__.co_firstlineno + 2
    assert long.startswith(f"fused  {models.__file__}:{line} in leaky: {STEPS} steps, ")
    assert short.startswith(f"plain  {__file__}:{model.__code__.co_firstlineno + 1} in ")
    assert ": 3 steps, " in short
    assert missing == (
        "plain  <string>:1 in unread: it runs as it was loaded, since its source cannot be found"
    )


def test_a_traceback_has_the_users_lines_and_one_of_ours():
    class Failing(Leaky):
        def forward(self, x):
            return self.helper(super().forward(x))

        def helper(self, x):
            return x[1]

    (model := fuse(Failing()))(frames())
    with pytest.raises(IndexError) as caught:
        model(frames()[:, :1])
    stack = traceback.extract_tb(caught.tb)
    assert [frame.filename for frame in stack[3:]] == ["<torchnerv.fuse>", __file__, __file__]
    assert stack[-1].line == "return x[1]"


def test_an_optimizer_of_torchs_is_not_converted():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

    @fuse
    def update():
        optimizer.zero_grad()
        optimizer.step()

    with pytest.warns(FusionWarning):
        update()
    assert fusion_report(update) == "no loop has run"
