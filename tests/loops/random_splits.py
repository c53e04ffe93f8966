"""Random steps with several cycles and any work between them, and their comparison with the loop.

A `Case` is plain data. So one that fails can be shrunk, printed, and pasted into a test.
"""

import copy
import random
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import nn

from tests.loops import random_operations as operations
from tests.loops.cases import by_hand, divided_as, in_chunks_of, tensors
from torchnerv import scan
from torchnerv.errors import FusionWarning
from torchnerv.loops.auto import costs, history
from torchnerv.loops.fusing import fused
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.utils.recent import Recent

# How a carry holds its value `[B, width]`: the way in, the way out, and whether the loop by
# hand can mask it.
FORMS = {
    "rows": (lambda a: a, lambda c: c, True),
    "in place": (lambda a: a, lambda c: c * 1, False),
    "image": (lambda a: a.unflatten(1, (2, -1)), lambda c: c.flatten(1), True),
    "columns": (lambda a: a.t(), lambda c: c.t(), False),
    "layers": (lambda a: torch.stack([a, a.sin()]), lambda c: c[0] * c[1].cos(), False),
}
OUTPUTS = {
    "value": lambda a: a,
    "view": lambda a: a[:, 1::2],
    "class": lambda a: a[:, 0] > 0.0123,
    "loss": lambda a: a.square().mean(),
}


class Case(NamedTuple):
    """A step and a call of it.

    Attributes:
        program: Each line is an operation and its two operands, and appends a value. The first
            values are two frames and then the carries.
        carries, outputs: The form of each, and the value that it takes.
        until: How far a clock in the carry must get, which runs at a speed that the data set.
        chunk: The steps that a split runs at once, if not its own choice.
        threads: The arguments of `divided_as`.
        frozen: Which of `xs`, `init` and the weights need no gradient.
        ignored: The numbers of the results that the loss leaves out.
        mode: The name of the context of torch's in which the call is made.
    """

    program: tuple[tuple[str, int, int], ...]
    carries: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]
    seed: int = 0
    steps: int = 9
    batch: int = 3
    width: int = 4
    dtype: torch.dtype = torch.float64
    dim: int = 0
    reverse: bool = False
    lengths: bool = False
    resets: bool = False
    until: float | None = None
    chunk: int | None = None
    threads: tuple[int, ...] | None = None
    frozen: tuple[str, ...] = ()
    ignored: tuple[int, ...] = ()
    mode: str = "enable_grad"

    def __repr__(self):
        pairs = self._asdict().items()
        own = (f"{k}={v!r}" for k, v in pairs if v != self._field_defaults.get(k, ...))
        return f"Case({', '.join(own)})"

    def uses(self, table):
        return any(name in table for name, *_ in self.program)


def _program(rng, count, size, has_masks):
    """Return the lines, and for each of so many carries its next value."""
    tables = [operations.ROWWISE] * 3
    tables += [operations.STRUCTURED] * rng.choice([0, 2, 3])
    tables += [operations.ACROSS_ROWS] * rng.choice([0, 0, 1])
    tables += [operations.TESTS] * (rng.random() < 0.2)
    tables += [operations.STATEFUL] * (rng.random() < 0.2 and not has_masks)
    between = tables + [operations.TORCH_ONLY] * rng.choice([0, 3, 6])
    lines, known, nexts = [], [0, 1], []

    def add(tables, *operands):
        operands = operands or (known[-1], rng.choice(known))
        lines.append((rng.choice([*rng.choice(tables)]), *rng.sample(operands, 2)))
        known.append(1 + count + len(lines))

    for carry in range(2, 2 + count):
        for _ in range(rng.randint(0, size)):
            add(between)
        kind = rng.choices(["cycle", "stepped", "delay", "any"], [12, 2, 2, 2])[0]
        if kind in ("cycle", "stepped"):
            add([["mean", "gate", "linear"]], carry, known[-1])
            for _ in range(rng.randint(kind == "stepped", size)):
                add([operations.TORCH_ONLY] if kind == "stepped" else tables)
        nexts.append(rng.choice([*known, *range(2, 2 + count)]) if kind == "any" else known[-1])
        known.insert(len(known) if kind in ("delay", "any") else 0, carry)
    for _ in range(rng.randint(0, size)):
        add(between)
    if rng.random() < 0.15:  # one cycle through all
        nexts[0] = known[-1]
    return tuple(lines), nexts, known


def random_case(seed, size=2, most_steps=24):
    rng = random.Random(seed)
    lengths, resets, count = rng.random() < 0.3, rng.random() < 0.3, rng.choice([1, 2, 2, 3])
    program, nexts, known = _program(rng, count, size, lengths or resets)
    forms = [name for name in FORMS if name != "columns" or not (lengths or resets)]
    carries = tuple((rng.choice(["rows"] * 6 + forms), own) for own in nexts)
    dim = rng.randint(0, 1)
    kinds = ["value"] * 3 + [name for name in OUTPUTS if name != "loss" or not (lengths or dim)]
    values = [known[-1], *rng.choices(known, k=2)][: rng.choice([0, 1, 1, 1, 2, 3])]
    steps = rng.randint(most_steps // 4, most_steps)
    return Case(
        program,
        carries,
        tuple((rng.choice(kinds), own) for own in values),
        seed,
        steps,
        batch=rng.choice([3, 5, 17] if lengths or resets else [2, 3, 4, 5, 17]),
        width=rng.choice([4, 6, 8, 20]),
        dtype=torch.float32 if rng.random() < 0.25 else torch.float64,
        dim=dim,
        reverse=rng.random() < 0.4,
        lengths=lengths,
        resets=resets,
        until=round(rng.uniform(0.3, 1.1) * steps, 2)
        if not lengths and rng.random() < 0.3
        else None,
        chunk=rng.choice([None, 1, 2, 3, 7]),
        threads=rng.choice([None, (*(rng.randint(1, 3) for _ in range(3)), rng.randint(1, 9))]),
        frozen=tuple(name for name in ("xs", "init", "weights") if rng.random() < 0.3),
        ignored=tuple(k for k in range(count + len(values)) if rng.random() < 0.2),
        mode=rng.choice(["enable_grad"] * 6 + ["no_grad", "inference_mode"]),
    )


class RandomStep(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, shape = case, (case.batch, case.width)
        for name, module in operations.members(case.width).items():
            self.add_module(name, module)
        self.gain, self.own = (
            nn.Parameter(torch.randn(case.width)),
            nn.Parameter(torch.randn(shape)),
        )
        self.tilt, self.gap = nn.Buffer(torch.rand(case.width) / 9), nn.Buffer(torch.eye(2) * 30)
        self.gap[0, 0], self.average = 0, nn.Buffer(torch.randn(case.width))
        self.memory = torch.randn(shape, dtype=case.dtype)
        self.to(case.dtype).requires_grad_("weights" not in case.frozen)

    def forward(self, carry, x):
        case, (state, clock) = self.case, carry
        pairs = list(zip(state, case.carries, strict=True))
        values = [*x, *(FORMS[form][1](own) for own, (form, _) in pairs)]
        for name, a, b in case.program:
            values.append(operations.OPERATIONS[name](self, values[a], values[b]))
        after = [
            own.mul_(0.5).add_(values[k]) if form == "in place" else FORMS[form][0](values[k])
            for own, (form, k) in pairs
        ]
        if clock is not None:
            clock = clock + 2 * values[-1].detach()[:, 0].sigmoid()
        return (after, clock), [OUTPUTS[kind](values[k]) for kind, k in case.outputs]

    def until(self, carry):
        return (carry[1] > self.case.until).any()


def _arguments(case):
    def drawn(*shape, frozen):
        return torch.randn(shape, dtype=case.dtype).requires_grad_(frozen not in case.frozen)

    sizes = (case.batch, case.steps) if case.dim else (case.steps, case.batch)
    options = {"dim": case.dim, "reverse": case.reverse}
    lengths, resets = torch.randint(case.steps + 1, [case.batch]), torch.rand(sizes) < 0.1
    options |= {"lengths": lengths} if case.lengths else {}
    options |= {"resets": resets, "reset_to": 0.25} if case.resets else {}
    xs = [drawn(*sizes, case.width, frozen="xs") for _ in range(2)]
    return [drawn(case.batch, case.width, frozen="init") for _ in case.carries], xs, options


def _outcome(run, step, starts, xs, options):
    """Return the results, the state, and the gradients for fixed random cotangents."""
    case = step.case
    init = [FORMS[form][0](x.clone()) for x, (form, _) in zip(starts, case.carries, strict=True)]
    clock = None if case.until is None else torch.zeros(case.batch, dtype=case.dtype)
    until = None if case.until is None else step.until
    with getattr(torch, case.mode)():
        (carry, clock), ys = run(step, (init, clock), xs, until=until, **options)
    found = {"carry": carry, "ys": ys, "clock": clock, "init": init, "memory": step.memory}
    generator, loss = torch.Generator().manual_seed(0), step.memory.sum()
    for k, y in enumerate((*carry, *ys)):
        if k not in case.ignored and case.mode == "enable_grad":
            loss = loss + (y * torch.randn(y.shape, generator=generator, dtype=case.dtype)).sum()
    named = {f"init{k}": x for k, x in enumerate(starts)} | {"x0": xs[0], "x1": xs[1]}
    named = {k: x for k, x in (named | dict(step.named_parameters())).items() if x.requires_grad}
    gradients = [*map(torch.zeros_like, named.values())]
    if loss.requires_grad and case.mode == "enable_grad":
        gradients = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
    step.memory = step.memory.detach()
    found |= {f"the gradient of {k}": g for k, g in zip(named, gradients, strict=True)}
    return found | dict(step.named_buffers())


def _plain_loop(case):
    """Return the loop by hand, unless the step could tell what else it puts in masked rows."""
    sees_padding = case.lengths and case.uses(operations.ACROSS_ROWS | operations.TESTS)
    is_unusual = any(not FORMS[form][2] for form, _ in case.carries)
    if sees_padding or (is_unusual and (case.lengths or case.resets)):
        return lambda *args, **options: scan(*args, **options, backend="stepped")
    return by_hand


@contextmanager
def _counting(ways):
    """Make `"auto"` take every kernel that there is, and count the ways in which steps have run."""
    run = fused._run_stretch

    def counted(body, call, *arguments):
        stretch = run(body, call, *arguments)
        way = (
            "stepped cycle" if body.refusal else "split" if isinstance(body, SplitStep) else "fused"
        )
        ways[way] += stretch.steps
        ways["broken assumption"] += stretch.steps < call.steps
        return stretch

    with (
        patch.object(fused, "_run_stretch", counted),
        patch.object(costs, "fewest_steps", return_value=0),
        patch.object(history, "_VERDICTS", Recent(9)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", FusionWarning)
        yield
    for warning in caught:
        if str(warning.message).startswith("scan runs the plain loop, since"):
            ways["refused:" + str(warning.message).split("since", 1)[1].split(", at ")[0]] += 1


def check_case(case, run=scan):
    """Compare `run` with the plain loop, and return the ways in which it has run any steps.

    It is called twice, since the second call may reuse what the first has found.
    """
    torch.manual_seed(case.seed)
    plain, ways = copy.deepcopy(step := RandomStep(case)), Counter()
    for _ in range(2):
        arguments = _arguments(case)
        expected = _outcome(_plain_loop(case), plain, *arguments)
        with ExitStack() as stack:
            stack.enter_context(_counting(ways))
            if case.chunk:
                stack.enter_context(in_chunks_of(case.chunk))
            if case.threads:
                stack.enter_context(divided_as(*case.threads))
            found = _outcome(run, step, *arguments)
        limit = 1e-4 if case.dtype == torch.float32 else 1e-9
        for name, own in expected.items():
            largest = max([1, *(float(x.detach().double().abs().max()) for x in tensors(own))])
            torch.testing.assert_close(
                found[name], own, rtol=0, atol=limit * largest, msg=f"{name}: {{}}".format
            )
    return {*+ways} or {"plain"}


def _without(case, line, operand):
    """Return a case without one line of its program, with one of its operands for its value."""
    gone = 2 + len(case.carries) + line

    def moved(k):
        return case.program[line][operand] if k == gone else k - (k > gone)

    lines = (own for k, own in enumerate(case.program) if k != line)
    return case._replace(
        program=tuple((name, moved(a), moved(b)) for name, a, b in lines),
        carries=tuple((form, moved(k)) for form, k in case.carries),
        outputs=tuple((kind, moved(k)) for kind, k in case.outputs),
    )


def _simpler(case):
    for line in reversed(range(len(case.program))):
        yield from (_without(case, line, operand) for operand in (1, 2))
    for name, default in case._field_defaults.items():
        if name != "seed":
            yield case._replace(**{name: default})
    for k in range(len(case.outputs)):
        yield case._replace(outputs=case.outputs[:k] + case.outputs[k + 1 :], ignored=())
    for k, (_, value) in enumerate(case.carries):
        yield case._replace(carries=(*case.carries[:k], ("rows", value), *case.carries[k + 1 :]))


def shrunk(case, fails):
    """Return a case that still fails, but does not once any one thing is taken from it."""
    tried = {case}
    while True:
        others = (own for own in _simpler(case) if not (own in tried or tried.add(own)))
        if (smaller := next(filter(fails, others), None)) is None:
            return case
        case = smaller
