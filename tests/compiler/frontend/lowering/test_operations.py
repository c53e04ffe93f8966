"""Every entry of the table of operations against torch, with arguments made from its schema.

The values include those at which a function has no derivative, and ties.
"""

import pytest
import torch
import torch.nn.functional as F

from tests.loops.cases import compare, leaf, never_taking_over, tensors, vectors_across_rows
from torchnerv import explain, scan
from torchnerv._compat.tensors import is_composite
from torchnerv.compiler.frontend.lowering import draws, on_gpus, pooling, resizing
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.compiler.frontend.lowering.views import VIEWS
from torchnerv.loops.fusing import plans
from torchnerv.utils.ranges import checked_ids

aten = torch.ops.aten
ROWS, SHAPE = 3, (3, 4, 6)
KINKS = [0, 0, 1, -1, 0.5, -0.5, 0.5, 3, -3, 25, -25]
POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal", "pow", "div", "addcdiv"}
POSITIVE |= {"remainder", "fmod", "xlogy", "special_xlog1py", "hypot"}
BY_NAME = {"min": -0.5, "min_val": -0.5, "correction": 1, "ord": 3, "eps": 0.1, "diagonal": 1}
BY_NAME |= {"index": -2, "start": 1, "end": 4, "step": 2, "dim0": 1, "dim1": -1, "split_size": 3}
BY_NAME |= {"split_sizes": [1, 3], "shifts": [2], "pad": [2, -1], "repeats": [1, 2, 1]}
BY_NAME |= {"size": [ROWS, 2, 12], "keepdim": True, "half_to_float": False, "approximate": "tanh"}
BY_TYPE = {"number": 0.5, "int": 1, "List[int]": [1], "float": 0.5, "bool": False}


def ids(x):
    return (x.detach().abs() * 7).long() % 4


def regular(x):
    """Return a well-conditioned matrix, whose rows must be exchanged."""
    return x[..., :4].tanh() + 5 * torch.eye(4).roll(1, 0)


def definite(x):
    return x.tanh() @ x.tanh().mT + 4 * torch.eye(x.shape[-2])


# Where a schema cannot tell what fits. Each takes two tensors that vary and a [6, 6] weight.
BY_HAND = {
    "mm": lambda a, b, w: (a[:, 0] @ w, (w @ b[:, 0].T).T, a @ w.T, F.linear(a, w[:1])),
    "bmm": lambda a, b, w: (
        a @ b.mT,
        w @ a.mT,
        torch.einsum("bhi,hio->bho", a, w.expand(4, 6, 6).sin()),
    ),
    "addmm": lambda a, b, w: torch.addmm(b[:, 0], a[:, 0], w, beta=0.5, alpha=2),
    "baddbmm": lambda a, b, w: torch.baddbmm(a[..., :4], a, b.mT, beta=0),
    "_scaled_dot_product_flash_attention_for_cpu": lambda a, b, w: [
        F.scaled_dot_product_attention(*(x[:, None].tanh() for x in (a, b, a + b)), **options)
        for options in ({}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.eye(4) == 0})
    ],
    "convolution": lambda a, b, w: (
        F.conv1d(a, w[:4, None, :3], w[0, :4], padding=2, groups=4),
        F.conv1d(b, w[:4, None, :2], dilation=2, groups=4),
    ),
    "_trilinear": lambda a, b, w: F.bilinear(a[..., :3], b, w.view(2, 3, 6), w[0, :2]),
    "block_diag": lambda a, b, w: (
        a
        @ torch.block_diag(
            *torch.zeros_like(w).add_(w + a.new_ones(6))[:3, :4].split([1, 2]), w[3:]
        )
    ),
    "mv": lambda a, b, w: a[:, 0] @ w[0],
    "addmv": lambda a, b, w: torch.addmv(b[:, 0, 0], a[:, 0], w[0]),
    "dot": lambda a, b, w: a * torch.zeros(6, dtype=w.dtype).add_(a.new_ones(6)).dot(w[0]),
    "pow": lambda a, b, w: [
        a ** b.tanh(),
        2**a,
        *(a**n for n in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.7)),
    ],
    "max": lambda a, b, w: (*a.max(1), *a.max(-1, True)),
    "min": lambda a, b, w: (*a.min(1), *a.long().min(2)),
    "linalg_vector_norm": lambda a, b, w: [
        a.norm(p, dim=d) for p in (1, 2, 3, torch.inf) for d in (1, (1, 2))
    ],
    "index_put": lambda a, b, w: (
        a.index_put([b > 0], a.new_tensor(2)),
        a.index_put([b[:, :, 0] > 0], w[0]),
        aten.index_put(a, [None, w[0, :4] > 0], a.new_tensor(2)),
        a.index_put([torch.arange(ROWS), ids(b)[:, 0, 0]], b[:, 1]),
        a.index_put([torch.arange(ROWS)[:, None], ids(b)[:, 0]], w[0], accumulate=True),
        aten.index_put(a, [None, None, torch.tensor([4, -1])], b[..., :2]),
    ),
    "index": lambda a, b, w: (
        a[:, [0, -1, 0]],
        a[range(ROWS), ids(b)[:, 0, 0]],
        w[ids(a) - 2],
        w[:, ids(a)[:, 0]],
        w[ids(a), ids(b)],
        a[torch.arange(ROWS), ids(b)[:, 0, 0]],
        a[torch.arange(ROWS), :, ids(b)[:, 0, 0]],
        a[:, torch.tensor([[1], [2]]), torch.tensor([5, 0, 3])],
    ),
    "index_select": lambda a, b, w: (
        a.index_select(2, torch.tensor([5, 1, 1])),
        w.index_select(0, ids(a)[:, 0, 0]),
    ),
    "gather": lambda a, b, w: (
        a.gather(1, ids(b)),
        a.mT.gather(2, ids(b)[:, :2, :3]),
        w.gather(0, ids(a)[:, 0]),
    ),
    "scatter": lambda a, b, w: (
        a.scatter(2, ids(b), 2.0),
        a.scatter(1, ids(b)[:, :1], b[:, :1]),
        a.scatter(2, (ids(b)[..., :1] + torch.arange(3)) % 6, b[..., :3]),
    ),
    "scatter_add": lambda a, b, w: (
        a.scatter_add(1, ids(b), b),
        a.scatter_add(2, ids(b)[..., :1], b[..., :1]),
    ),
    "index_copy": lambda a, b, w: a.index_copy(2, torch.tensor([4, 1]), b[..., :2]),
    "index_fill": lambda a, b, w: a.index_fill(1, torch.tensor([3, 0]), 2.5),
    "index_add": lambda a, b, w: a.index_add(1, torch.tensor([3, 0, 3, 1]), b),
    "nll_loss_forward": lambda a, b, w: F.cross_entropy(
        a[:, 0], ids(b)[:, 0, 0], reduction="none", ignore_index=1
    ),
    "searchsorted": lambda a, b, w: (
        torch.searchsorted(a.abs().round().cumsum(2), b, right=True),
        torch.searchsorted(torch.arange(4.0), b),
    ),
    "bucketize": lambda a, b, w: [
        torch.bucketize(a, torch.arange(4.0), right=r) for r in (False, True)
    ],
    "unfold": lambda a, b, w: (a.unfold(2, 3, 2), b.unfold(1, 2, 1), a.unfold(-1, 6, 4)),
    "im2col": lambda a, b, w: F.unfold(torch.stack([a, b], 1), (2, 3), (2, 1), 1, (1, 2)),
    "pixel_shuffle": lambda a, b, w: F.pixel_shuffle(torch.cat([a, b], 1).view(-1, 8, 2, 3), 2),
    "_cdist_forward": lambda a, b, w: (
        torch.cdist(a, a),
        torch.cdist(a[:, 0], w, 1),
        torch.cdist(a, b, 3),
    ),
    "_euclidean_dist": lambda a, b, w: [
        torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
        for x, y in ((a, b), (a, w), (a[:, 0], w))
    ],
    "norm": lambda a, b, w: [F.pairwise_distance(a, b, p) for p in (1, 2, 2.5)],
    "dist": lambda a, b, w: a * torch.zeros_like(w).add_(a.new_ones(6)).dist(w, 3),
    "nansum": lambda a, b, w: a.where(b > 0, torch.nan).nansum(1),
    "count_nonzero": lambda a, b, w: (a.count_nonzero(1), (b > 0).count_nonzero((1, 2))),
    "aminmax": lambda a, b, w: a.detach().aminmax(dim=1),
    "logit": lambda a, b, w: (a.tanh().mul(0.4).add(0.5).logit(), b.logit(0.1)),
    "atanh": lambda a, b, w: (0.9 * a.tanh()).atanh(),
    "acosh": lambda a, b, w: (a.abs() + 1.1).acosh(),
    "mse_loss": lambda a, b, w: F.mse_loss(a, b, reduction="none"),
    "smooth_l1_loss": lambda a, b, w: F.smooth_l1_loss(a, b, reduction="none", beta=0.5),
    "huber_loss": lambda a, b, w: F.huber_loss(a, b, reduction="none", delta=0.5),
    "binary_cross_entropy": lambda a, b, w: F.binary_cross_entropy(
        a.tanh().sigmoid(), b.sigmoid(), w[0].detach(), reduction="none"
    ),
    "nll_loss2d_forward": lambda a, b, w: F.cross_entropy(
        a, ids(b)[:, 0], w[0, :4].detach(), reduction="none", ignore_index=1
    ),
    "asin": lambda a, b, w: (0.9 * a.tanh()).asin(),
    "acos": lambda a, b, w: (0.9 * a.tanh()).acos(),
    "heaviside": lambda a, b, w: a.detach().heaviside(b.detach()),
    "trace": lambda a, b, w: a * w.new_zeros(6, 6).add_(a.new_ones(6) * w).trace(),
    "linalg_cross": lambda a, b, w: torch.linalg.cross(a[..., :3], b[..., 3:]),
    "embedding": lambda a, b, w: (F.embedding(ids(a), w), F.embedding(ids(b)[:, 0, 0], w, 1)),
    "one_hot": lambda a, b, w: F.one_hot(ids(a), 7),
    "checked_ids": lambda a, b, w: checked_ids(ids(a), 4),
    "div": lambda a, b, w: (
        a / b,
        2 / a,
        *(
            x.div(y, rounding_mode=m)
            for m in ("floor", "trunc")
            for x, y in ((a.detach() - 3, b.detach()), (ids(a) - 2, -2))
        ),
    ),
    "floor_divide": lambda a, b, w: (
        (ids(a) - 2) // (ids(b) + 1),
        (a.detach() - 2) // 0.75,
        ids(a) // -1,
    ),
    "remainder": lambda a, b, w: ((a - 2) % b, a % -0.75, (ids(a) - 2) % (ids(b) + 1)),
    "fmod": lambda a, b, w: ((a - 2).fmod(b), (ids(a) - 2).fmod(2)),
    "nan_to_num": lambda a, b, w: (1 / a.detach() * b.detach()).nan_to_num(2, 3) + a.nan_to_num(),
    "binary_cross_entropy_with_logits": lambda a, b, w: F.binary_cross_entropy_with_logits(
        a, b.sigmoid(), w[0].detach(), reduction="none", pos_weight=w[1].detach().abs()
    ),
    "sort": lambda a, b, w: (*a.sort(1), *b.sort(stable=True, descending=True)),
    "topk": lambda a, b, w: (*a.topk(2, 1), *b.topk(4, largest=False, sorted=False)),
    "kthvalue": lambda a, b, w: (a + torch.arange(6) / 7).kthvalue(2, keepdim=True),
    "median": lambda a, b, w: a.median(1),
    "nanmedian": lambda a, b, w: a.where(torch.arange(6) != ids(b), torch.nan).nanmedian(2, True),
    "prod": lambda a, b, w: (a.prod(1), b.tanh().prod(2, True)),
    "_is_all_true": lambda a, b, w: a if (a == a)._is_all_true() else b,
    "_is_any_true": lambda a, b, w: a if (a > 0)._is_any_true() else b,
    "linalg_inv_ex": lambda a, b, w: (regular(a).inverse(), regular(b)[:, :1, :1].exp().inverse()),
    "linalg_pinv": lambda a, b, w: (regular(a).pinverse(), torch.linalg.pinv(definite(b))),
    "_linalg_solve_ex": lambda a, b, w: (
        torch.linalg.solve(regular(a), b),
        torch.linalg.solve(regular(a), b[..., 0]),
        torch.linalg.solve(regular(a), b.mT, left=False),
        torch.linalg.solve(regular(w[None, :4])[0], b),
    ),
    "_linalg_det": lambda a, b, w: regular(a).det(),
    "_linalg_slogdet": lambda a, b, w: (*regular(a).slogdet(), definite(b).logdet()),
    "linalg_cholesky_ex": lambda a, b, w: [
        torch.linalg.cholesky(definite(a) + 0.01 * b[..., :4].tanh(), upper=u)
        for u in (False, True)
    ],
    "linalg_solve_triangular": lambda a, b, w: (
        torch.linalg.solve_triangular(definite(a), b, upper=True),
        torch.linalg.solve_triangular(definite(w[:3]), b[:, :3, 0].T, upper=False),
        torch.linalg.solve_triangular(
            a[..., :4].tanh(), b.mT, upper=False, left=False, unitriangular=True
        ),
    ),
    "cholesky_solve": lambda a, b, w: [
        b.cholesky_solve(torch.linalg.cholesky(definite(a), upper=u), u) for u in (False, True)
    ],
    "cholesky_inverse": lambda a, b, w: torch.linalg.cholesky(definite(a)).cholesky_inverse(),
    "diag_embed": lambda a, b, w: a.diag_embed(),
    "diagonal": lambda a, b, w: (a.diagonal(0, 1, 2), a.diagonal(-1, 2, 1), b.diagonal(3, -2, -1)),
    "_prelu_kernel": lambda a, b, w: F.prelu(a, w[0, :4]),
    "log_sigmoid_forward": lambda a, b, w: F.logsigmoid(a),
    "native_layer_norm": lambda a, b, w: (
        F.layer_norm(a, [6], w[0], w[1]),
        F.layer_norm(b, [4, 6]),
    ),
    "native_group_norm": lambda a, b, w: F.group_norm(a, 2, w[0, :4], w[1, :4]),
    "native_batch_norm": lambda a, b, w: F.batch_norm(a, *w[:2, :4].detach().exp(), *w[2:4, :4]),
    "_to_copy": lambda a, b, w: [a.to(kind) for kind in (torch.int16, torch.bool, torch.int64)],
    "copy": lambda a, b, w: (a.clone().copy_(b[:, :1]), a.clone().copy_(w[0] > 0)),
    "view": lambda a, b, w: (a.view(-1, 3), a.view(-1), a.view(ROWS, 2, -1)),
    "fill": lambda a, b, w: (a.clone().fill_(2.5), a.clone().fill_(w[0, 0])),
    "full": lambda a, b, w: torch.full(SHAPE, 2.5, dtype=a.dtype).mul_(a),
    "zeros": lambda a, b, w: torch.zeros(SHAPE, dtype=a.dtype).add_(a),
    "ones": lambda a, b, w: torch.ones(SHAPE, dtype=a.dtype).sub_(a),
    "empty": lambda a, b, w: torch.empty(SHAPE, dtype=a.dtype).copy_(a),
    "empty_like": lambda a, b, w: torch.empty_like(a).copy_(b),
    "empty_strided": lambda a, b, w: torch.empty_strided(SHAPE, a.stride(), dtype=a.dtype).copy_(b),
    "new_empty": lambda a, b, w: a.new_empty(SHAPE).copy_(b),
    "expand": lambda a, b, w: a[:, :1].expand(2, -1, 5, -1),
    "permute": lambda a, b, w: a.permute(2, 0, -2),
    "squeeze": lambda a, b, w: (a[:, :1].squeeze(), a[:, :1].squeeze((1, 2)), a.squeeze(1)),
    "t": lambda a, b, w: a[:, 0].t(),
}


def argument(schema, name, a, b, w, operands):
    kind = (
        str(schema.type)
        .removeprefix("Optional[")
        .removesuffix("]" * ("Optional" in str(schema.type)))
    )
    if kind == "Tensor":
        x = (
            b > 0
            if schema.name in ("mask", "condition")
            else w[0, 0]
            if schema.name == "value"
            else next(operands)
        )
        return (x * 2).detach().int() if name.startswith("bitwise") else x
    if kind == "List[Tensor]":
        return [a, b, w[:4].expand(SHAPE)]
    if schema.name in ("dtype", "layout", "device", "pin_memory", "memory_format"):
        return None
    return BY_NAME.get(schema.name, BY_TYPE.get(kind))


def from_schemas(name):
    """Return a function that calls each overload that computes something new from tensors."""
    overloads = [getattr(getattr(aten, name), own) for own in getattr(aten, name).overloads()]
    overloads = [
        op
        for op in overloads
        if torch._C._dispatch_has_kernel(op.name())
        and not (
            op._schema.is_mutable
            or is_composite(op)
            or "mode" in op.name()
            or "decimals" in op.name()
        )
        and {"dim", "dims"} & {x.name for x in op._schema.arguments}
        >= ({"dim"} if name in REDUCING else set())
    ]

    def function(a, b, w):
        results = []
        for op in overloads:
            operands = iter([a, b, w[0]])
            given = {x: argument(x, name, a, b, w, operands) for x in op._schema.arguments}
            if name.startswith("bitwise"):
                given = {
                    x: 5 if value == 0.5 else value
                    for x, value in given.items()
                    if not torch.is_tensor(value)
                } | {x: v for x, v in given.items() if torch.is_tensor(v)}
            ordered = [(x, given[x]) for x in op._schema.arguments]
            results.append(
                op(
                    *(v for x, v in ordered if not x.kwarg_only),
                    **{x.name: v for x, v in ordered if x.kwarg_only},
                )
            )
        return results

    assert overloads
    return function


REDUCING = {"sum", "mean", "any", "all"}
ON_GPUS = {*on_gpus.ENTRIES, "_scaled_dot_product_efficient_attention", "cudnn_batch_norm"}
ELSEWHERE = {*draws.ENTRIES, *({*pooling.ENTRIES, *resizing.ENTRIES} - {*BY_HAND}), *ON_GPUS}
"""These have their cases in `test_draws.py`, `test_convolution.py` and `tests/device/loops.py`."""
ON_THE_HOST = [name for name in (*OPERATIONS, *VIEWS) if name not in ELSEWHERE]


def drawn(*shape, dtype, positive):
    x = torch.randn(shape, dtype=dtype)
    x = torch.where(
        torch.rand(shape) < 0.4, x.new_tensor(KINKS)[torch.randint(len(KINKS), shape)], x
    )
    return (x.abs() + 0.5 if positive else x).requires_grad_()


@pytest.mark.parametrize(
    ("dtype", "narrow"),
    [(torch.float64, False), (torch.float32, False), (torch.float64, True)],
    ids=str,
)
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_an_entry(name, dtype, narrow, monkeypatch):
    with vectors_across_rows(narrow):
        check_entry(name, dtype, monkeypatch)


def check_entry(name, dtype, monkeypatch, backend="fused"):
    table, used = OPERATIONS if name in OPERATIONS else VIEWS, []
    entry, function = table[name], BY_HAND.get(name) or from_schemas(name)
    monkeypatch.setitem(table, name, lambda *a, **k: used.append(1) or entry(*a, **k))
    monkeypatch.setattr(plans, "is_faster_in_torch", lambda *_: False)
    a, b, w = (
        drawn(*s, dtype=dtype, positive=name in POSITIVE)
        for s in ((2, *SHAPE), (2, *SHAPE), (6, 6))
    )

    def step(_, x):
        return None, tensors(function(*x, w))

    with never_taking_over():
        compare(step, None, (a, b), [w], backend)
    assert used


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool], ids=str
)
def test_integers_and_booleans(dtype):
    def step(total, x):
        total = (total + x) * x
        ys = total > x, total.sum(1), total / 2, torch.maximum(total, x), total * 0.5, total.amin(1)
        return total, (*ys, total.int().argmax(1), total == 1)

    xs = torch.randint(-128, 128, (5, 3, 19)).to(dtype)
    compare(step, xs[0], xs)


def test_mixed_precision():
    gain = torch.randn((), dtype=torch.float64, requires_grad=True)

    def step(h, x):
        return (h.tanh() * gain).add_(x), (h.double() * x).exp()

    compare(step, torch.randn(3, 4), torch.randn(5, 3, 4).double().requires_grad_(), [gain])


def test_writes_through_views():
    def step(h, x):
        own = torch.empty_like(h)
        part = own[:, 2:].view(-1, 2, 2).transpose(1, 2)
        own[:, :2], own[:, 2:] = x[:, 4:], h[:, 2:]
        before = part.clone()
        own[:, 3] = 0.25
        part[:, 0].zero_()
        torch.tanh(own[:, :1].detach(), out=(apart := torch.empty(len(h), 1, dtype=h.dtype)))
        own[:, :2].sub_(apart)
        return own.tanh(), (before, part.clone())

    xs = drawn(5, 3, 6, dtype=torch.float64, positive=False)
    compare(step, xs[0], xs)


@pytest.mark.parametrize("name", ["sin", "cos", "pow"])
def test_functions_of_float32_at_special_values(name):
    values = torch.tensor(
        [0, -0.0, 1, -1, 0.5, -2.5, 2, -3, 1e-40, 3e5, -1e7, 1e30, torch.inf, -torch.inf, torch.nan]
    )
    values = torch.cat([values, torch.randn(40) * 30])
    x, y = torch.cartesian_prod(values, values).t()[:, None, None]
    function = torch.pow if name == "pow" else lambda x, _: getattr(torch, name)(x)
    _, found = scan(lambda _, pair: (None, function(*pair)), None, (x, y), backend="fused")
    x = x if name == "pow" else x * (x.abs() > 1e-38)  # only a power keeps subnormal numbers
    torch.testing.assert_close(
        found, function(x.double(), y.double()).float(), rtol=2e-7, atol=1e-44, equal_nan=True
    )


def test_indexing_by_a_scalar():
    table, xs = leaf(9, 3, 4), torch.arange(-4, 5)
    compare(
        lambda h, t: ((h + table[t] * h[:, t % 4, None]).tanh(), table[t, t % 3]),
        leaf(3, 4),
        xs,
        [table],
    )
    assert "by a scalar" in explain(
        lambda h, t: (h.clone()[t % 3].add_(1) + h, None), leaf(3, 4), xs
    )


def test_a_scalar_that_bounds_a_slice_is_no_index():
    def step(h, t):
        return (h + h[t % 3 :, 0].sum()).tanh(), None

    assert explain(step, leaf(3, 4), torch.arange(9), backend="fused").startswith("refused")


def test_an_assignment_at_a_scalar_names_its_cure():
    def step(h, t):
        (h := h.clone())[:, t % 4] = 1.0
        return h, None

    assert "Use i[None]" in explain(step, leaf(3, 4), torch.arange(9))


def test_a_write_that_autograd_does_not_see():
    compare(
        lambda h, x: (h, F.cosine_similarity(h, x * (x[:, :1] > 0) + 1e-9)),
        leaf(3, 4),
        leaf(6, 3, 4),
    )


@pytest.mark.parametrize("cholesky", [False, True])
def test_an_ill_conditioned_system_leaves_a_small_residual(cholesky):
    basis = torch.linalg.qr(torch.randn(4, 2, 6, 6)).Q
    a = basis * torch.logspace(0, -4, 6) @ basis.mT

    def solve(_, x):
        return None, x[1].cholesky_solve(
            torch.linalg.cholesky(x[0])
        ) if cholesky else torch.linalg.solve(*x)

    with never_taking_over():
        _, found = scan(solve, None, (a, b := a @ torch.randn(4, 2, 6, 1)), backend="fused")
    assert (a @ found - b).abs().max() < 1e-6
