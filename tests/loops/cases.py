"""Cells made of a function, and their comparison with a loop by hand or the reference backend."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from tests.nn.network.graphs import assert_same, results, with_backend
from torchnerv import scan
from torchnerv.compiler.backends.cpu import plan
from torchnerv.compiler.runtime import program
from torchnerv.loops.auto import history
from torchnerv.loops.fusing import prepared, record, repeated
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.nn import Network
from torchnerv.utils.recent import Recent


class Cell(nn.Module):
    """`function(cell, x, h)` gives the next h. It may use `mix`, `gain` and the given members."""

    def __init__(self, function, width=3, **members):
        super().__init__()
        self.function, self.mix = function, nn.Linear(width, width)
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *rows):
        return self.function(self, *rows)


def looped(function, width=3, delay=-1, backend="fused", fill=0.0, **members):
    cell, sources = Cell(function, width, **members), {"h": ["x", f"h@{delay:+}"]}
    return Network({"x": width}, {"h": cell}, sources, "h", {"h": width}, fill, backend).double()


def plain(cell, x, h):
    """The tests that need no other cell share this one's kernels."""
    return (x * cell.gain + cell.mix(h)).tanh()


def call_of(net, steps=6, batch=3, lengths=False, resets=False):
    """With NaN in the padding, and a random state."""
    x = torch.randn(steps, batch, *net._inputs["x"].shape).to(net._like)
    call = {"lengths": torch.randint(steps + 1, [batch]) if lengths else None}
    if lengths:
        x[torch.arange(steps)[:, None] >= call["lengths"]] = torch.nan
    state = {k: torch.randn_like(v).requires_grad_() for k, v in net.initial_state(batch).items()}
    call["resets"] = torch.rand(steps, batch) < 0.2 if resets else None
    return call | {"inputs": {"x": x.requires_grad_()}, "state": state}


def check(net, call=None, ignoring=()):
    """The outputs, the state and every gradient. The loss leaves out the results to ignore."""
    call, backend = call or call_of(net), net.backend

    def partly(**call):
        return [{k: v.detach() if k in ignoring else v for k, v in d.items()} for d in net(**call)]

    found = results(net, call, partly)
    expected = results(with_backend(net, "reference"), call, partly)
    with_backend(net, backend)
    assert_same(found, expected)


def divided_as(groups, parts, loop_parts, chunk, band=2):
    """Within it, small calls are divided among threads as large ones are."""

    def divide(steps, batch, *_):
        used = min(groups, batch)
        rows = -(-batch // used)
        sizes = rows, min(chunk, steps), 1, min(band, rows)
        return plan.Division(used, parts, min(loop_parts, parts), *sizes)

    return patch.object(plan, "divide", divide)


@contextmanager
def nothing_prepared():
    """Within it, no call finds what an earlier one has prepared or noted outside it."""
    with (
        patch.object(prepared, "_PREPARED", Recent(99)),
        patch.object(repeated, "_ENTRIES", Recent(99)),
        patch.object(history, "_VERDICTS", Recent(99)),
    ):
        yield


@contextmanager
def vectors_across_rows(narrow):
    """Within it, kernels have their vectors across the rows or within them, whatever their size."""
    with (
        patch.object(program, "is_narrow", return_value=narrow),
        patch.object(program, "_PROGRAMS", Recent(9)),
        patch.object(record, "_KNOWN", Recent(9)),
        nothing_prepared(),
    ):
        yield


@contextmanager
def never_taking_over():
    """Fail unless a kernel runs within it, and keeps to its assumptions."""
    found = []

    def watched(run):
        def watching(*arguments):
            found.append(held := [False])
            outcome = run(*arguments)
            held[0] = True
            return outcome

        return watching

    with ExitStack() as stack:
        for body in (FusedStep, SplitStep):
            stack.enter_context(patch.object(body, "run", watched(body.run)))
        yield
    assert {held for (held,) in found} == {True}


@contextmanager
def in_chunks_of(steps):
    """Within it, a split step runs so many steps at once."""
    with patch.object(SplitStep, "chunk_steps", steps):
        yield


def by_hand(
    step,
    init,
    xs=None,
    *,
    length=None,
    dim=0,
    reverse=False,
    lengths=None,
    resets=None,
    reset_to=0,
    until=None,
    backend=None,
):
    """What `scan` means, in code that shares nothing with it."""

    def each(function, *trees):
        return tree_map(lambda *parts: None if parts[0] is None else function(*parts), *trees)

    def rows(mask, a, b):
        return torch.stack([x if taken else y for taken, x, y in zip(mask, a, b, strict=True)])

    steps = length or tensors(xs)[0].shape[dim]
    lengths = None if lengths is None else torch.as_tensor(lengths)
    resets = resets.t() if dim and resets is not None else resets
    if isinstance(reset_to, int | float):
        reset_to = each(lambda x: x.new_tensor(reset_to), init)
    carry, ys = init, {}
    for t in reversed(range(steps)) if reverse else range(steps):
        x = each(lambda x, t=t: x.select(dim, t), xs)
        if resets is not None and (border := t + reverse) < steps:
            fresh = resets[border] & (True if lengths is None else border < lengths)
            carry = each(
                lambda c, to, fresh=fresh: rows(fresh, to.expand_as(c), c), carry, reset_to
            )
        if lengths is None:
            carry, ys[t] = step(carry, x)
            if until and until(carry):
                break
            continue
        real = t < lengths
        after, y = step(carry, each(lambda x, real=real: rows(real, x, torch.ones_like(x)), x))
        carry = each(lambda new, old, real=real: rows(real, new, old), after, carry)
        ys[t] = each(lambda y, real=real: rows(real, y, torch.zeros_like(y)), y)
    return carry, each(lambda *parts: torch.stack(parts, dim), *(ys[t] for t in sorted(ys)))


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(run, step, init, xs, weights=(), order=1, **options):
    """The results, and their gradients for fixed random cotangents, up to that order."""
    found = {"results": run(step, init, xs, **options)}
    leaves = [x for x in tensors([init, xs, list(weights), options]) if x.requires_grad]
    scored = tensors(found["results"])
    for k in range(order if torch.is_grad_enabled() else 0):
        generator = torch.Generator().manual_seed(k)
        loss = sum(
            (y * torch.randn(y.shape, generator=generator, device="cpu").to(y)).sum()
            for y in scored
        )
        if not (leaves and scored and loss.requires_grad):
            scored = found[k] = [*map(torch.zeros_like, leaves)]
            continue
        scored = found[k] = list(
            torch.autograd.grad(
                loss, leaves, retain_graph=True, create_graph=k + 1 < order, materialize_grads=True
            )
        )
    return found


def compare(step, init, xs=None, weights=(), backend="fused", run=scan, **options):
    """Check the results and every gradient against the loop by hand."""
    weights = list(weights)
    found = outcome(run, step, init, xs, weights, backend=backend, **options)
    expected = outcome(by_hand, step, init, xs, weights, **options)
    single = any(x.dtype == torch.float32 for x in tensors([init, xs, expected]))
    limit = 1e-4 if single else 1e-9
    torch.testing.assert_close(found, expected, rtol=limit, atol=limit, equal_nan=True)
    return found["results"]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def as_step(cell):
    return lambda h, x: (h := cell(x, h), h)


class Sloped(torch.autograd.Function):
    """Its backward pass calls a function for its slope."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.slope() * ctx.saved_tensors[0].square()), None
