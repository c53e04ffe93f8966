"""Whatever a step does in Python happens as often as in the plain loop, and costs little to see."""

import array
import collections
import contextlib
import copy
import copyreg
import dataclasses
import functools
import gc
import io
import itertools
import logging
import operator
import os
import random
import sys
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import Sloped, by_hand, compare, leaf, never_taking_over
from tests.nn.network.graphs import assert_same
from torchnerv import explain, scan
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.errors import BackendError

pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
STEPS, COUNT = 40, 0


def with_effect(effect):
    """All steps of this kind share one kernel."""

    def step(h, x):
        effect()
        return (h := (h + x).tanh()), h

    return step


def in_a_large_array():
    counts = np.zeros(300_000)
    return lambda: operator.setitem(counts, 7, counts[7] + 1), lambda: counts[7]


def in_a_row_of_an_array():
    counts = np.zeros((9, 2))

    def effect():
        counts[3][1] += 1

    return effect, lambda: counts[3, 1]


def by_a_ufunc():
    counts = np.zeros(1)
    return lambda: np.add(counts, 1, out=counts), lambda: counts[0]


def in_an_array_of_objects():
    logs = np.array([[], None], dtype=object)
    return lambda: logs[0].append(1), lambda: len(logs[0])


def in_an_attribute_of_a_tensor():
    tensor = torch.zeros(1)

    def effect():
        tensor.count = getattr(tensor, "count", 0) + 1

    return effect, lambda: tensor.count


def by_a_for_loop():
    counter = itertools.count()

    def effect():
        for _ in counter:
            break

    return effect, lambda: next(counter)


def by_unpacking_a_generator():
    counter = (k for k in range(999))
    return lambda: [*itertools.islice(counter, 1)], lambda: next(counter)


def beside_many_objects():
    others, log = [SimpleNamespace(a=k) for k in range(30_000)], []
    return lambda: log.append(others[len(log)].a), lambda: len(log)


def among_too_many_objects():
    logs = [[] for _ in range(60_000)]
    return lambda: logs[len(logs) - 1].append(1), lambda: len(logs[-1])


def through_compiled_code():
    logs = [[]]
    return lambda: [*map(list.append, logs, [1])], lambda: len(logs[0])


def through_a_partial():
    log = []
    return functools.partial(log.append, 1), lambda: len(log)


def in_a_default():
    def effect(log=[]):  # noqa: B006
        log.append(1)

    return effect, lambda: len(effect.__defaults__[0])


def in_a_global():
    def effect():
        global COUNT
        COUNT += 1

    start = COUNT
    return effect, lambda: COUNT - start


def in_a_class():
    class Counted:
        count = 0

        def __init__(self):
            type(self).count += 1

    return Counted, lambda: Counted.count


def in_a_decorator():
    calls = 0

    def counted(function):
        def wrapper(*args, **kwargs):
            nonlocal calls
            calls += 1
            return function(*args, **kwargs)

        return wrapper

    class Layer(nn.Module):
        @counted
        def forward(self):
            pass

    return Layer(), lambda: calls


def on_the_result_of_a_call():
    class Owner:
        def __init__(self):
            self.inner = SimpleNamespace(log=[])

        def get(self):
            return self.inner

    own = Owner()
    return lambda: own.get().log.append(1), lambda: len(own.inner.log)


def on_either_side_of_a_branch():
    a, b = SimpleNamespace(log=[]), SimpleNamespace(log=[])
    return lambda: (a if a is not b else b).log.append(1), lambda: len(a.log)


def by_a_computed_name():
    own = type("Own", (), {})()
    own.log_1 = []
    return lambda: getattr(own, f"log_{len('a')}").append(1), lambda: len(own.log_1)


def in_a_child_of_a_module():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.Identity()
            self.child.count = 0

        def forward(self):
            next(self.children()).count += 1

    return (model := Model()), lambda: model.child.count


def in_a_cached_result():
    log = functools.cache(list)
    return lambda: log().append(1), lambda: len(log())


def in_a_slot():
    own = dataclasses.make_dataclass("Own", ["count"], slots=True)(0)
    return lambda: setattr(own, "count", own.count + 1), lambda: own.count


def in_the_standard_library():
    counter = collections.Counter()
    return lambda: counter.update("a"), lambda: counter["a"]


def in_a_file():
    file = io.StringIO()
    return lambda: file.write("a"), file.tell


def in_a_scheduler():
    optimizer = torch.optim.SGD([leaf(1)], 0.1)
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return scheduler.step, lambda: scheduler.last_epoch


def in_hooks_that_it_adds():
    layer, calls = nn.Identity(), []
    return (
        lambda: layer.register_forward_hook(lambda *_: calls.append(1)),
        lambda: layer(0) or len(calls),
    )


def in_an_inner_scan():
    log, xs = [], torch.zeros(1, 2)

    def effect():
        scan(lambda h, _: (h, log.append(1)), xs[0], xs, lengths=[1, 1])

    return effect, lambda: len(log)


@pytest.mark.parametrize(
    "counter",
    [
        in_a_large_array,
        in_a_row_of_an_array,
        by_a_ufunc,
        in_an_array_of_objects,
        in_an_attribute_of_a_tensor,
        by_a_for_loop,
        by_unpacking_a_generator,
        beside_many_objects,
        among_too_many_objects,
        through_compiled_code,
        through_a_partial,
        in_a_default,
        in_a_global,
        in_a_class,
        in_a_decorator,
        on_the_result_of_a_call,
        on_either_side_of_a_branch,
        by_a_computed_name,
        in_a_child_of_a_module,
        in_a_cached_result,
        in_a_slot,
        in_the_standard_library,
        in_a_file,
        in_a_scheduler,
        in_hooks_that_it_adds,
        in_an_inner_scan,
    ],
)
def test_a_count_reaches_the_number_of_steps_and_explain_adds_nothing(counter):
    effect, count = counter()
    arguments = with_effect(effect), leaf(2, 3), leaf(STEPS, 2, 3)
    assert explain(*arguments).startswith("stepped: ")
    scan(*arguments)
    assert count() == STEPS


def test_a_count_in_an_attribute_of_the_carry():
    def step(h, x):
        after = (h + x).tanh() * getattr(h, "count", 1)
        after.count = getattr(h, "count", 1) + 1
        return after, after

    compare(step, leaf(2, 3), leaf(STEPS, 2, 3), backend="auto")


def test_output_appears_at_every_step(capfd, caplog):
    logger = logging.getLogger("a step")
    for effect, cause in [
        (lambda: print("step"), "calls print"),
        (lambda: sys.stdout.write("step\n"), "uses a|may advance"),
        (lambda: os.write(1, b"step\n"), "uses write"),
        (lambda: logger.warning("step"), "uses logging"),
    ]:
        arguments = with_effect(effect), leaf(2, 3), leaf(STEPS, 2, 3)
        assert any(own in explain(*arguments) for own in cause.split("|"))
        scan(*arguments)
        assert capfd.readouterr().out.count("step") + len(caplog.records) == STEPS


def test_a_warning_is_shown_as_often_as_its_filter_says():
    for action, times in [("always", STEPS), ("default", 1)]:
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            step = with_effect(lambda: warnings.warn("old", DeprecationWarning, 1))
            scan(step, leaf(2, 3), leaf(STEPS, 2, 3))
        assert sum(own.category is DeprecationWarning for own in shown) == times


def with_its_own_objects():
    @dataclasses.dataclass
    class Pair:
        items: list

    def effect(verbose=False, **options):
        options.pop("unused", None)
        found, table = [], {"a": []}
        for k, name in enumerate(iter(("a", "b"))):
            found.append(k)
            table["a"] += [name]
        pair = copy.copy(Pair(found))
        pair.items = [own for own in pair.items if own]
        with contextlib.suppress(KeyError), torch.no_grad():
            if verbose:
                print(table)
        logging.getLogger("quiet").debug("step")

    return effect


def test_a_step_that_changes_only_what_it_has_made_is_fused(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, io.StringIO, repr)  # as an extension may
    arguments = with_effect(with_its_own_objects()), leaf(2, 3), leaf(STEPS, 2, 3)
    with never_taking_over():
        compare(*arguments)
    assert explain(*arguments).startswith(f"fused: {STEPS} steps")


def test_the_cost_follows_what_the_step_reads_and_not_what_it_could_reach():
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.LayerNorm(3) for _ in range(300))
            self.table = {k: SimpleNamespace(rate=0.5) for k in range(60_000)}
            self.file, self.array = io.StringIO(), np.ones((2**24, 1))

        def unused(self):
            self.file.write(next(iter(self.table)))

    model, k = Large().double(), 5

    def step(h, x):
        gain = model.blocks[-1].weight * model.table[k].rate * float(model.array[k][0])
        return (h * gain + x).tanh(), None

    with Watch([step]) as watch:
        step(leaf(2, 3), leaf(2, 3))
    assert len(watch.seen) < 20
    assert explain(step, leaf(2, 3), leaf(STEPS, 2, 3)).startswith(f"fused: {STEPS} steps")


def seeding_its_own(generator):
    return torch.rand(3, generator=generator.manual_seed(1))


def seeding_torchs(_):
    torch.manual_seed(1)
    return torch.rand(3)


def forking(_):
    with torch.random.fork_rng([]):
        return torch.rand(3)


def setting_the_state(generator, state=torch.Generator().get_state()):  # noqa: B008
    [generator][len("")].set_state(state)
    return torch.rand(3, generator=generator)


@pytest.mark.parametrize(
    "mask",
    [
        seeding_its_own,
        seeding_torchs,
        forking,
        setting_the_state,
        lambda _: torch.rand(3, generator=torch.Generator()),
    ],
)
def test_a_step_that_seeds_has_the_same_mask_each_time(mask):
    generator = torch.Generator()
    _, ys = scan(lambda h, x: (h, mask(generator) * x), None, torch.ones(STEPS, 2, 3))
    assert (ys == ys[0]).all()


@pytest.mark.parametrize("draw", [lambda: random.uniform(0, 1), lambda: random.gauss(0, 1)])
def test_pythons_random_numbers_under_compile_and_export(draw):
    def run(xs):
        return scan(lambda h, x: (h, x * draw()), xs[0], xs)[1]

    torch.compiler.reset()
    assert len(torch.compile(run, backend="eager")(torch.ones(6, 1)).unique()) == 6
    module = type("Noisy", (nn.Module,), {"forward": lambda _, xs: run(xs)})()
    exported = torch.export.export(module, (torch.ones(6, 1),)).module()
    assert len(exported(torch.ones(6, 1)).unique()) == 6


@pytest.mark.parametrize("trained", [False, True])
def test_a_hook_on_the_incoming_carry(trained):
    def step(h, x):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return (h := (h + x).tanh()), h

    def gradients(run):
        init = xs[0] * 2 if trained else torch.zeros(2, 3).double()
        h, ys = run(step, init, xs)
        return torch.autograd.grad(h.sum() + ys.sum() + init.sum(), xs)

    xs = leaf(STEPS, 2, 3)
    assert_same(gradients(scan), gradients(by_hand))


@pytest.mark.parametrize("steps", [8, 16, 17, STEPS])
def test_a_seed_gives_the_same_numbers_whatever_ran_before(steps):
    settings, xs = SimpleNamespace(bends=False), leaf(steps, 2, 3)

    def run():
        def step(h, x):
            h = F.dropout(h + x).tanh()
            return (h.i0() if settings.bends else h), h

        torch.manual_seed(0)
        return scan(step, xs[0], xs)[1]

    first, settings.bends = run(), True
    run()
    settings.bends = False
    assert torch.equal(run(), first)
    with torch.no_grad():
        run()
    assert torch.equal(run(), first)


def test_a_seed_gives_the_same_numbers_while_caches_fill():
    rate, memo, xs = functools.cache(lambda: 0.5), {}, leaf(STEPS, 2, 3)

    def step(h, x):
        return (h := F.dropout(h + x, memo.setdefault("rate", rate())).tanh()), h

    found = []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(scan(step, xs[0], xs)[1])
    assert torch.equal(*found)


def test_a_class_and_the_tensor_in_its_closure_are_freed():
    def run():
        gain = leaf(3)

        class Step:
            def __call__(self, h, x):
                return (h + x).tanh(), gain

        scan(Step(), leaf(2, 3), leaf(STEPS, 2, 3))
        return weakref.ref(gain), weakref.ref(Step)

    references = run()
    gc.collect()
    assert [own() for own in references] == [None, None]


def test_a_setting_of_a_backward_pass_that_changes_after_the_forward_pass():
    settings, xs = SimpleNamespace(slope=1.0), leaf(6, 2, 3)
    step = lambda h, x: (Sloped.apply(h, lambda: settings.slope) + x, None)  # noqa: E731
    losses = [scan(step, xs[0], xs, backend="fused")[0].sum() for _ in range(2)]
    losses[0].backward()
    settings.slope = 2.0
    with pytest.raises(BackendError, match="reads slope, which has changed"):
        losses[1].backward()


def test_another_tracer_is_put_back():
    def tracer(*_):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        compare(with_effect(int), leaf(2, 3), leaf(STEPS, 2, 3))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


@dataclasses.dataclass
class Logged:
    entries: object


def by_keyword(own):
    match own:
        case Logged(entries=found):
            found.append(1)


def by_position(own):
    match own:
        case Logged(found):
            found.append(1)


def through_a_copy(own):
    twin = copy.copy(own)
    twin.entries.append(1)


def directly(own):
    own.entries.append(1)


@pytest.mark.parametrize(
    ("append", "make"),
    [
        (by_keyword, list),
        (by_position, list),
        (through_a_copy, list),
        (directly, bytearray),
        (directly, lambda: array.array("f")),
    ],
)
def test_a_sequence_grows_at_every_step_however_it_is_reached(append, make):
    own = Logged(make())
    arguments = with_effect(lambda: append(own)), leaf(2, 3), leaf(STEPS, 2, 3)
    assert explain(*arguments).startswith("stepped: ")
    scan(*arguments)
    assert len(own.entries) == STEPS


@pytest.mark.parametrize("verbose", [False, True])
def test_a_print_on_the_line_of_its_condition_counts_only_if_it_runs(verbose, capsys):
    arguments = with_effect(lambda: verbose and print("step")), leaf(2, 3), leaf(STEPS, 2, 3)
    assert explain(*arguments).startswith("stepped: " if verbose else "fused: ")
    scan(*arguments)
    assert capsys.readouterr().out.count("step") == STEPS * verbose
    assert sys.getprofile() is None


def test_a_stack_of_contexts_and_a_profilers_label_are_no_effects():
    def effect():
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.profiler.record_function("step"))

    assert explain(with_effect(effect), leaf(2, 3), leaf(STEPS, 2, 3)).startswith("fused: ")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_runs_in_the_plain_loop():
    layer = torch.jit.script(nn.Linear(3, 3).double())
    compare(lambda h, x: (layer(h + x), h), leaf(2, 3), leaf(STEPS, 2, 3), backend="auto")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_function_keeps_its_gradient_once_torch_has_optimised_it():
    @torch.jit.script
    def cell(h, x):
        return (h + x).tanh()

    def step(h, x):
        with torch.no_grad():
            cell(h, x)
        return (h := cell(h, x)), h

    class Neuron(nn.Module):
        charge = staticmethod(cell)

        def forward(self, h, x):
            return (h := self.charge(h, x)), h

    init, xs = leaf(2, 3), leaf(200, 2, 3)
    for own in (lambda h, x: (h := cell(h, x), h), Neuron()) * 2:
        compare(own, init, xs, backend="auto")
    with pytest.raises(BackendError, match="TorchScript"):
        scan(step, init, xs, backend="fused")
    with torch.no_grad():
        torch.testing.assert_close(scan(step, init, xs, backend="fused"), by_hand(step, init, xs))


@pytest.mark.parametrize(
    "require", [torch.Tensor.requires_grad_, lambda x, on: setattr(x, "requires_grad", on)]
)
def test_a_weight_that_is_frozen_for_a_part_of_the_step_gets_no_gradient_there(require):
    gain, init, xs = leaf(3), leaf(2, 3), leaf(STEPS, 2, 3)

    def step(h, x):
        require(gain, False)
        kept = h * gain
        require(gain, True)
        return (kept + x * gain).tanh(), h

    compare(step, init, xs, [gain], backend="auto")
    assert "place in autograd" in explain(lambda h, x: (require(gain, False), (h, x))[1], init, xs)
    assert gain.requires_grad
