"""No entry of the table of operations drops an argument of its operator."""

import dis
import inspect
from functools import partial

import pytest
import torch

from tests.loops.cases import compare, leaf
from torchnerv import explain, scan
from torchnerv._compat.tensors import argument_names
from torchnerv.compiler.frontend.lowering import schemas
from torchnerv.compiler.frontend.lowering.leaves import Leaves
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Site
from torchnerv.compiler.frontend.lowering.views import VIEWS
from torchnerv.compiler.frontend.recording.events import operator_of
from torchnerv.compiler.ir.interpreter import evaluate
from torchnerv.compiler.ir.values import make

aten = torch.ops.aten


def unread(function, skipped=0):
    """Yield the arguments that a function never reads, and those of the formulas that it wraps."""
    if isinstance(function, partial):
        yield from unread(function.func, skipped)
    if not inspect.isfunction(function) or "frontend" not in function.__module__:
        return
    code = function.__code__
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    read = {*code.co_cellvars}
    for opname, names in steps:
        if "LOAD_FAST" in opname:
            read.update([names] if isinstance(names, str) else names)
    names = list(inspect.signature(function).parameters.values())[skipped:]
    yield from (x.name for x in names if x.name not in read and x.annotation is not Site)
    if ("STORE_FAST", "_") in steps and code.co_flags & inspect.CO_VARARGS:
        yield "a part of *args"
    for cell in function.__closure__ or ():
        yield from unread(cell.cell_contents)


@pytest.mark.parametrize(
    ("entry", "dropped"),
    [
        (lambda site, x, dim, half_to_float: (x, dim), ["half_to_float"]),
        (lambda site, x, **options: x, ["options"]),
        (lambda site, x, dim: lambda: (x, dim), []),
    ],
)
def test_an_unread_argument_is_found(entry, dropped):
    entry.__module__ = "frontend"
    assert [*unread(partial(entry), 1)] == dropped


def test_each_entry_reads_all_that_it_takes():
    found = {name: [*unread(entry, 1)] for name, entry in (OPERATIONS | VIEWS).items()}
    assert {name: own for name, own in found.items() if own} == {}


def test_what_is_left_out_is_in_the_schemas():
    for name, left_out in schemas._OF_SOME.items():
        assert left_out <= {*argument_names(getattr(aten, name).default)}


def lowered(op, dtype, x, /, *args, **kwargs):
    """Return what an operator's entry makes of a tensor, if its result has that dtype."""
    operator, leaves = operator_of(op), Leaves()
    given = make("input", (), tuple(x.shape), x.dtype, 0)
    args, kwargs = schemas.entry_arguments(operator, (Rows(given, None, leaves), *args), kwargs)
    result = OPERATIONS[operator.pure](Site(leaves, dtype), *args, **kwargs).value
    evaluate([result], known := {given: x[None]}, 1)
    return known[result][0]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("op", "args", "kwargs", "twin"),
    [
        (aten._softmax.default, (1, True), {}, torch.softmax),
        (aten._log_softmax.default, (1, True), {}, torch.log_softmax),
        (aten._safe_softmax.default, (1, torch.float32), {}, torch.softmax),
        (aten.sum.dim_IntList, ([1],), {"dtype": torch.float32}, torch.sum),
        (aten.mean.dim, ([1],), {"dtype": torch.float32}, torch.mean),
        (aten.prod.dim_int, (1,), {"dtype": torch.float32}, torch.prod),
        (aten.cumsum.default, (1,), {"dtype": torch.float32}, torch.cumsum),
        (aten.cumprod.default, (1,), {"dtype": torch.float32}, torch.cumprod),
        (
            aten.linalg_vector_norm.default,
            (2, [1]),
            {"dtype": torch.float32},
            torch.linalg.vector_norm,
        ),
    ],
)
def test_a_wider_result_is_computed_in_its_own_dtype(op, args, kwargs, twin, half):
    """So autocast on a GPU calls them. A CPU has no `half_to_float`."""
    x = (10 * torch.randn(4, 16)).to(half)
    found = lowered(op, torch.float32, x, *args, **kwargs)
    torch.testing.assert_close(
        found, twin(x.float(), dim=1), rtol=1e-5, atol=1e-6 * (twin is torch.log_softmax)
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_positions_are_not_counted_in_half_precision(half):
    x = torch.eye(2100, dtype=half)[[257, 2049]]
    assert lowered(aten.argmax.default, torch.int64, x, 1).tolist() == [257, 2049]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.round(decimals=1),
        lambda x: x.index_add(1, torch.tensor([0, 2]), x[:, :2], alpha=2),
        lambda x: x.scatter(1, torch.zeros(3, 1).long(), 2.0, reduce="multiply"),
        lambda x: (x[0] > 0).any(dim=()),
    ],
)
def test_an_argument_that_an_entry_does_not_know_is_refused(function):
    assert explain(lambda _, x: (None, function(x)), None, leaf(9, 3, 4)).startswith("stepped")


@pytest.mark.parametrize("name", ["index_add", "index_copy", "index_fill"])
def test_a_negative_index_counts_from_the_end_only_where_it_does_in_torch(name):
    def step(h, at):
        return getattr(h, name)(1, at[None], 2.0 if name == "index_fill" else h[:, :1]), None

    call = step, leaf(3, 4), torch.tensor([1, 2, 0, 1, -1])
    if name == "index_fill":
        compare(*call)
    else:
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            scan(*call, backend="fused")
