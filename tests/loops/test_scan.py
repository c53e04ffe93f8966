"""The options, errors and warnings of `scan`, and `explain`."""

import random
import warnings
from collections import OrderedDict, namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.loops.cases import as_step, by_hand, compare, leaf, never_taking_over
from torchnerv import explain, scan
from torchnerv.compiler.frontend.recording import custom_functions
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import FusionWarning
from torchnerv.loops.run import in_full
from torchnerv.nn import GRU, GRUCell

Pair = namedtuple("Pair", "h c")
pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


@pytest.fixture(params=["fused", "stepped", "auto"])
def backend(request):
    return request.param


def running_sum(total, x):
    return total + x, total + x


def test_known_values(backend):
    xs = torch.arange(1.0, 6)[:, None].expand(5, 2)
    options = {"lengths": [5, 3], "resets": (xs == 3) & torch.tensor([True, False]), "reset_to": 10}
    total, ys = scan(running_sum, torch.zeros(2), xs, **options, backend=backend)
    assert (total.tolist(), ys.t().tolist()) == ([22, 6], [[1, 3, 13, 17, 22], [1, 3, 6, 0, 0]])
    total, ys = scan(running_sum, torch.zeros(2), xs, reverse=True, **options, backend=backend)
    assert (total.tolist(), ys.t().tolist()) == ([13, 6], [[13, 12, 12, 9, 5], [6, 5, 3, 0, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("backend", ["fused", "stepped"])
@settings(max_examples=30)
@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 1), *[st.booleans()] * 3)
def test_trees_with_every_option(backend, dtype, steps, batch, dim, reverse, lengths, resets):
    cell, sizes = nn.LSTMCell(2, 3, dtype=dtype), (batch, steps) if dim else (steps, batch)

    def step(carry, x):
        h, c = cell(x["seen"] * x["gain"][0][:, None], carry["state"])
        return {"state": Pair(h, c), "count": carry["count"] + 1, "no": None}, [
            h,
            None,
            {"on": c > 0},
        ]

    state = Pair(leaf(batch, 3, dtype=dtype), leaf(batch, 3, dtype=dtype))
    init = {"state": state, "count": torch.zeros(batch, dtype=torch.long), "no": None}
    xs = OrderedDict(seen=leaf(*sizes, 2, dtype=dtype), gain=[leaf(*sizes, dtype=dtype)])
    options = {"dim": dim, "reverse": reverse}
    if lengths:
        options["lengths"] = torch.randint(steps + 1, [batch])
    if resets:
        start = Pair(leaf(3, dtype=dtype), leaf(batch, 1, dtype=dtype))
        options["resets"] = torch.rand(sizes) < 0.3
        options["reset_to"] = {"state": start, "count": torch.tensor(7), "no": None}
    compare(step, init, xs, cell.parameters(), backend, **options)


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets_mean_what_they_do_for_a_gru(backend, reverse):
    gru, cell = GRU(2, 3, bidirectional=True, backend="reference").double(), GRUCell(2, 3).double()
    suffix = "_l0_reverse" if reverse else "_l0"
    cell.load_state_dict({key: gru.state_dict()[key + suffix] for key in cell.state_dict()})
    x, h = leaf(30, 4, 2), leaf(2, 4, 3)
    masks = {"lengths": [30, 0, 7, 1], "resets": torch.rand(30, 4) < 0.2}
    output, last = gru(x, h, **masks)
    found = scan(as_step(cell), h[int(reverse)], x, reverse=reverse, **masks, backend=backend)
    torch.testing.assert_close(found, (last[int(reverse)], output.chunk(2, 2)[reverse]))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_padding_may_hold_anything(backend, reverse):
    lengths, gain, xs = torch.tensor([20, 0, 3]), leaf(2), torch.rand(20, 3, 2).double() + 1
    xs[torch.arange(20)[:, None] >= lengths] = torch.nan

    def step(h, x):
        return (h := (h + gain * x.log()).tanh()), h

    results = compare(
        step, leaf(3, 2), xs.requires_grad_(), [gain], backend, lengths=lengths, reverse=reverse
    )
    assert results[1].isfinite().all()


@pytest.mark.parametrize("dim", [-1, -2, 2])
def test_other_axes(backend, dim):
    compare(running_sum, leaf(4, 4), leaf(4, 4, 4), backend=backend, dim=dim)


def test_no_inputs_no_outputs_no_carry(backend):
    compare(lambda h, _: (h.sin() + 1, None), leaf(2, 3), length=30, backend=backend)
    compare(lambda _, x: (None, x.sin()), None, leaf(30, 2, 3), backend=backend)
    compare(lambda c, x: (c, (c, x)), leaf(2), leaf(30, 2), backend=backend)
    compare(lambda c, x: (c[::-1], c[0] * x), (same := leaf(2), same), leaf(31, 2), backend=backend)


def test_loops_with_no_batch(backend):
    move, out = leaf(4, 4), leaf(2, 4)
    compare(lambda a, x: (a * x.tanh() + 1, a), leaf(), leaf(30), backend=backend)
    compare(
        lambda h, x: ((move @ h + x).tanh(), out @ h), leaf(4), leaf(30, 4), [move, out], backend
    )
    compare(lambda h, x: (h.softmax(0) * x, h.sum()), leaf(4), leaf(30), backend=backend)

    def filtered(state, x):
        mean, spread = state
        return ((spread @ mean).tanh() + x, (move @ spread @ move.T).tanh()), mean.dot(x)

    compare(filtered, (leaf(4), leaf(4, 4)), leaf(30, 4), [move], backend)


def test_things_without_rows_beside_a_batch(backend):
    def step(carry, x):
        (h, time), (frame, gap, code) = carry, x
        time = time + gap.exp()
        return ((h * time.sin() + frame + code).tanh(), time), (
            time,
            h.t(),
            torch.stack([h, frame]),
        )

    compare(step, (leaf(3, 5), leaf()), (leaf(30, 3, 5), leaf(30), leaf(30, 5)), backend=backend)


@pytest.mark.parametrize("size", [3, 4])
def test_tensors_from_outside_are_shared_or_one_a_row(backend, size):
    weight, gain, own, memory = leaf(size, size), leaf(size), leaf(3, size), leaf(3, 5, size)
    start = leaf(3, size)

    def step(h, x):
        attention = torch.bmm(memory, h[:, :, None]).softmax(1)
        seen = (attention * memory.tanh()).sum(1)
        return (h @ weight * gain + own * x + seen + start).tanh(), attention

    compare(step, start, leaf(30, 3, size), [weight, gain, own, memory], backend)


def test_the_result_of_earlier_work_gets_its_gradient():
    weight, xs = leaf(3), leaf(6, 2, 3)
    gain = weight.exp().expand(2, 3)
    compare(lambda h, x: (h.tanh() * gain + x, h), leaf(2, 3), xs, [weight, gain])


def test_a_step_may_ask_whether_its_carry_is_the_first(backend):
    start = leaf(2, 3)
    compare(
        lambda h, x: (x if h is start else h.tanh() + x, h), start, leaf(30, 2, 3), backend=backend
    )


def test_what_is_detached_requires_no_gradient(backend):
    def step(carry, x):
        return ((carry[0] + x).detach(), carry[1] + x), (x > 0, carry[0].detach() * 2, x * 2)

    carry, ys = scan(step, (leaf(2), leaf(2)), leaf(30, 2), backend=backend)
    assert [x.requires_grad for x in (*carry, *ys)] == [False, True, False, False, True]


def test_no_steps_and_no_rows(backend):
    init, calls = {"h": leaf(2, 3)}, []
    carry, ys = scan(
        lambda c, x: (c, (calls.append(1), c["h"] + x)), init, leaf(2, 0, 3), dim=1, backend=backend
    )
    assert carry["h"] is init["h"]
    assert (ys[0], ys[1].shape, calls) == (None, (2, 0, 3), [])
    assert scan(running_sum, leaf(0, 3), leaf(30, 0, 3))[1].shape == (30, 0, 3)


def test_batch_major_outputs_are_dense_and_may_be_written_to():
    xs = leaf(2, 6, 3)
    _, ys = scan(running_sum, leaf(2, 3), xs, dim=1, backend="fused")
    assert ys.is_contiguous()
    ys.mul_(2).sum().backward()
    assert xs.grad[0, :, 0].tolist() == [12, 10, 8, 6, 4, 2]


H, X = torch.zeros(2, 3), torch.zeros(30, 2, 3)


@pytest.mark.parametrize(
    ("step", "init", "xs", "options", "message"),
    [
        (
            lambda c, x: ({"h": x[:, :2]}, x),
            {"h": H},
            X,
            {},
            r"init\['h'\] is float32\[2, 3\].*\[2, 2\]",
        ),
        (lambda c, x: ({"g": x}, x), {"h": H}, X, {}, r"init\['h'\] is a Tensor.*missing"),
        (lambda c, x: ((x, (x, x)), x), (H, H), X, {}, r"init\[1\] is a Tensor.*a container"),
        (lambda c, x: ([x, x], x), (H, H), X, {}, r"returns is \[.*but init is \("),
        (lambda c, x: (x, x), None, X, {}, "init is None, but in the carry.*a Tensor"),
        (lambda c, x: (c, 1.5), H, X, {}, "y is of type float"),
        (lambda c, x: x, H, X, {}, r"must return \(carry, y\), got a Tensor"),
        (running_sum, H, {"n": 0}, {}, r"xs\['n'\] is of type int"),
        (running_sum, H, {"a": X, "b": X[1:]}, {}, r"xs\['b'\] has 29 steps, but xs\['a'\] has 30"),
        (running_sum, H, X, {"length": 4}, "xs has 30 steps, but length is 4"),
        (running_sum, H, None, {}, "needs xs or length"),
        (running_sum, H, None, {"length": -1}, "length must be at least 0"),
        (running_sum, H, X, {"dim": 3}, "no axis 3"),
        (
            lambda c, x: (c, x.sum()),
            H,
            X.transpose(0, 1),
            {"dim": 1},
            "y is float32.*cannot be axis 1",
        ),
        (running_sum, H, X, {"lengths": [1, 2, 3]}, "one value for each of 2 rows"),
        (running_sum, H, X, {"lengths": [1, 31]}, "length 31 is outside"),
        (running_sum, H, X, {"resets": torch.zeros(2, 30)}, "time and batch are swapped"),
        (running_sum, (H, H[0]), X, {"lengths": [1, 2]}, r"init\[1\].*the batch of 2 rows"),
        (running_sum, H, X, {"resets": X[..., 0], "reset_to": H.t()}, "does not broadcast"),
        (
            running_sum,
            (H, H),
            X,
            {"resets": X[..., 0], "reset_to": (H,)},
            r"init\[1\].*in reset_to",
        ),
        (running_sum, H, X, {"backend": "quick"}, "backend must be one of"),
    ],
)
def test_errors_name_the_leaf(backend, step, init, xs, options, message):
    with pytest.raises(ValueError, match=message):
        scan(step, init, xs, **{"backend": backend} | options)


def test_an_exception_reaches_the_caller_as_it_is(backend):
    def step(h, x):
        raise error

    error = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        scan(step, H, X, backend=backend)
    assert raised.value is error
    compare(running_sum, leaf(2), leaf(30, 2), backend=backend)


def test_one_warning_for_each_step_and_cause_with_its_line():
    def run(function, steps=300, **options):
        xs = torch.zeros(steps, 2, 3, device=options.pop("device", "cpu"))
        scan(lambda h, x: (function(h) + x, None), xs[0], xs, **options)

    run(lambda h: h.i0(), steps=3)
    run(lambda h: h.i0(), backend="stepped")
    run(lambda h: h.i0(), device="meta")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for function in [lambda h: h.i0(), lambda h: h.i0().sin() * float(h.sum())] * 2:
            run(function, 3000)
    assert [(w.category, w.filename) for w in seen] == [(FusionWarning, __file__)] * 2
    line = f"(item), at {__file__}:{function.__code__.co_firstlineno}. Keep it"
    assert line in str(seen[1].message)


def test_a_kernel_that_is_asked_for_runs_a_single_step_too():
    with never_taking_over():
        compare(lambda h, x: (h + x, h), leaf(2, 3), leaf(1, 2, 3))


def test_a_step_past_the_size_limit():
    def step(h, x):
        for _ in range(4001):
            h = h + x
        return h, None

    with pytest.warns(FusionWarning, match="over 4,000 operations"):
        assert scan(step, torch.zeros(1), torch.ones(5, 1))[0] == 5 * 4001


def test_explain():
    arguments = as_step(nn.GRUCell(3, 3)), H
    text = explain(*arguments, torch.zeros(200, 2, 3))
    title = "fused: 200 steps of 2 rows in one kernel, with 1 product in the loop, 1 before it"
    assert text.splitlines()[0] == title
    assert "carry0: float32[B,3]" in text
    assert "pays only from" in explain(*arguments, X[:2])
    assert explain(*arguments, X[:2], backend="fused").startswith("fused: 2 steps")
    assert explain(*arguments, X, backend="stepped") == "stepped: asked for by name"
    assert explain(lambda h, x: (h.i0(), x), H, X, backend="fused").startswith(
        "refused: the step uses an operation"
    )


def test_explain_leaves_no_mark():
    class Counter:
        __slots__ = ("own",)
        shared = 0

    count, counter, log, norm = 0, Counter(), [], nn.BatchNorm1d(3)
    counter.own = 0

    def step(h, x):
        nonlocal count
        count, counter.own, Counter.shared = count + 1, counter.own + 1, Counter.shared + 1
        log.append(random.random())
        return norm(h + torch.rand(3)), None

    before = torch.get_rng_state().tolist(), random.getstate()
    assert "random numbers in Python" in explain(step, H, X)
    assert (count, counter.own, Counter.shared, log, norm.num_batches_tracked) == (0, 0, 0, [], 0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_outputs_that_no_row_has_made_end_with_each_row(backend):
    own = leaf(3, 2)
    compare(
        lambda h, x: (h + x, (torch.ones(3), own * 2)),
        leaf(3),
        leaf(30, 3),
        [own],
        backend,
        lengths=torch.tensor([5, 30, 2]),
    )


@pytest.mark.parametrize("options", [{}, {"reverse": True}])
def test_an_update_that_the_loss_does_not_reach_is_not_differentiated(backend, options):
    weight, xs = leaf(40, 40), leaf(30, 2, 40).detach()
    xs[0 if options else -1] = torch.nan

    def step(carry, x):
        h, _ = carry
        return ((h @ weight / 9 + x).tanh(), (weight[0] * x).abs().sqrt()), h

    def only_outputs(run):
        ys = run(step, (xs[1], xs[1]), xs, backend=backend, **options)[1]
        return torch.autograd.grad(ys.sum(), weight)

    torch.testing.assert_close(only_outputs(scan), only_outputs(by_hand))


def test_a_carry_that_is_only_written_is_differentiated_at_the_last_step(backend):
    gain, xs = leaf(3), torch.zeros(30, 2, 3).double()
    xs[-1] = 1
    compare(lambda _, x: ((gain.exp() * x).sqrt(), None), xs[0], xs, [gain], backend)


def test_results_may_be_detached_in_place():
    for init, xs, dim in [(leaf(), leaf(6), 0), (leaf(2, 3), leaf(2, 6, 3), 1)]:
        assert not any(
            x.detach_().requires_grad for x in scan(running_sum, init, xs, dim=dim, backend="fused")
        )


def test_a_lazy_module_is_not_tried_but_is_fused():
    layer = nn.LazyLinear(3, dtype=torch.float64)
    arguments = lambda h, x: ((layer(x) + h).tanh(), None), leaf(2, 3), leaf(9, 2, 5)
    assert "lazy module" in explain(*arguments)
    compare(*arguments)


def test_a_refusal_points_at_a_users_line_but_not_at_the_compilers():
    def text(file):
        return in_full(Unsupported("sorts", place=("the step", file, 7)), print)

    assert text("model.py") == "the step sorts, at model.py:7."
    assert text(custom_functions.__file__) == "the step sorts."
