"""Applies one of torch's operators to many steps at once, which are *stacked* on a first axis.

`torch.vmap` is the meaning, and serves most operators. The rules before it are quicker, and a loop
over the steps takes what it cannot.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.vmap import has_batching_rule
from torchnerv.compiler.frontend.lowering.views import VIEWS
from torchnerv.compiler.frontend.recording.events import Operator, tensors_in

_RESHAPING = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
_SPLITTING = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_COPYING = {"detach", "alias", "clone", "_to_copy", "copy", "fill", "zero"}
_RANDOM_ELEMENTS = {"bernoulli", "uniform", "normal", "exponential", "poisson", "native_dropout"}
_RANDOM_ELEMENTS |= {"rand_like", "randn_like", "randint_like", "_standard_gamma"}
_CHOOSING = {"max", "min", "median", "nanmedian"}
_POOLING = {"max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"}


class Use(NamedTuple):
    """An operator with its arguments.

    Attributes:
        stacked: The ids of the tensors among them that have the steps first.
        results: An example of each result for one step.
    """

    operator: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    stacked: Collection[int]
    steps: int
    results: Sequence[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def changed(self, change: Callable[[Tensor], Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments and the keywords, with a change to each tensor."""
        kwargs = {key: _changed(x, change) for key, x in self.kwargs.items()}
        return _changed([*self.args], change), kwargs

    def apply(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Call the operator with those."""
        args, kwargs = self.changed(change)
        return tensors_in(self.operator.op(*args, **kwargs))


def _changed(x: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(x, Tensor):
        return change(x)
    return [_changed(own, change) for own in x] if type(x) is list else x


Rule = Callable[[Use], list[Tensor]]


def _reshaped(use: Use) -> list[Tensor]:
    """Unlike `view`, this takes any strides."""
    return [use.args[0].reshape(use.steps, *use.results[0].shape)]


def _split(use: Use) -> list[Tensor]:
    x, sizes, dim = (*use.args, 0)[:3]
    return [*use.operator.op(x, sizes, dim + 1 if dim >= 0 else dim)]


def _cut(use: Use) -> list[Tensor]:
    """Serve `select` and `slice`."""
    x, dim, *others = use.args
    return [use.operator.op(x, dim + 1 if dim >= 0 else dim, *others)]


def _reduced(use: Use) -> list[Tensor]:
    """Serve the `sum` or the `mean` of all elements."""
    return [getattr(use.args[0].reshape(use.steps, -1), use.operator.name)(1)]


def _squared_error(use: Use) -> list[Tensor]:
    """Serve `mse_loss`, whose last argument is 1 for a mean and 2 for a sum."""
    pair, reduction = use.args[:2], (*use.args, 1)[2]
    a, b = (x if id(x) in use.stacked else x.expand(use.steps, *x.shape) for x in pair)
    if a.shape != b.shape or not reduction:
        raise NotImplementedError
    errors = use.operator.op(a, b, 0).reshape(use.steps, -1)
    return [errors.mean(1) if reduction == 1 else errors.sum(1)]


def _of_truth(use: Use) -> list[Tensor]:
    """Serve `_is_all_true` and `_is_any_true`, which under `vmap` reduce over the steps too."""
    flat = use.args[0].reshape(use.steps, -1)
    return [flat.all(1) if "all" in use.operator.name else flat.any(1)]


def _chosen_of_all(use: Use) -> list[Tensor]:
    """Serve `x.max()` and its like, whose ties share the gradient. Under `vmap` one takes all."""
    flat = use.args[0].reshape(use.steps, -1)
    chosen, _ = getattr(flat.detach(), use.operator.name)(1, keepdim=True)
    if not (flat.requires_grad and torch.is_grad_enabled()):
        return [chosen[:, 0]]
    ties = (flat == chosen) | (flat.isnan() & chosen.isnan())
    mean = flat.where(ties, 0).sum(1) / ties.sum(1)
    mean.detach().copy_(chosen[:, 0])  # which is not rounded
    return [mean]


def _has_other_gradient_under_vmap(use: Use) -> bool:
    """Whether `vmap` gets the results right, which is all that a trial shows, but no more."""
    if use.operator.pure == "index_fill":
        return isinstance(use.args[3], Tensor)
    if use.operator.name != "embedding":
        return use.operator.name == "select_scatter"
    table, _, *options = use.args
    padding, scales_by_frequency = (*options, *(-1, False)[len(options) :])[:2]
    return bool(scales_by_frequency or (padding >= 0 and id(table) in use.stacked))


def _elementwise(use: Use) -> list[Tensor]:
    rank = 1 + use.results[0].dim()
    return use.apply(
        lambda x: x[:, *[None] * (rank - x.dim())] if x.dim() < rank and id(x) in use.stacked else x
    )


def _clamped(use: Use) -> list[Tensor]:
    """Serve `clamp`, whose backward pass fails if its bounds have more axes than its argument."""
    x, *bounds = use.args
    if id(x) not in use.stacked:
        x = x.expand(use.steps, *x.shape)
    return _elementwise(use._replace(args=[x, *bounds], stacked={*use.stacked, id(x)}))


def _has_weak_scalars(use: Use) -> bool:
    """Whether a stack of scalars would widen a dtype, as each of them alone would not."""
    tensors = use.tensors
    dtypes = [x.dtype for x in tensors if x.dtype != torch.bool]
    scalars = (x for x in tensors if x.dim() == 1 and id(x) in use.stacked)
    numbers = [x.dtype for x in scalars if x.dtype != torch.bool]
    floats = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    return bool(numbers) and len(floats or set(dtypes)) > 1 and len(dtypes) > 1


def _pooled(use: Use) -> list[Tensor]:
    """Take all steps for one batch, with the channels last, which pools several times as fast."""
    x, *others = use.args
    if x.dim() != 5:
        raise NotImplementedError
    images = x.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return [y.unflatten(0, x.shape[:2]) for y in tensors_in(use.operator.op(images, *others))]


def _attended(use: Use) -> list[Tensor]:
    """Take all steps for one batch. A mask must be the same for all of that."""
    if any(x.dim() != 2 or id(x) in use.stacked for x in use.tensors[3:]):
        raise NotImplementedError
    stacked = (x if id(x) in use.stacked else x.expand(use.steps, *x.shape) for x in use.args[:3])
    results = use.operator.op(*(x.flatten(0, 1) for x in stacked), *use.args[3:], **use.kwargs)
    return [y.unflatten(0, (use.steps, -1)) for y in results]


def _batch_norm(use: Use) -> list[Tensor]:
    """Give each step channels of its own, so that it has its own statistics."""
    x, gain, bias, _, _, training, *numbers = use.args
    if not training or any(id(own) in use.stacked for own in tensors_in([gain, bias])):
        raise NotImplementedError
    affine = [own if own is None else own.repeat(use.steps) for own in (gain, bias)]
    folded = x.transpose(0, 1).flatten(1, 2)
    y, *statistics = use.operator.op(folded.contiguous(), *affine, None, None, True, *numbers)
    y = y.unflatten(1, (use.steps, -1)).transpose(0, 1)
    # A further result of cuDNN's is its working memory, which only its backward pass reads.
    spare = (x.new_empty((), dtype=own.dtype).expand(len(x), *own.shape) for own in use.results[3:])
    return [y, *(own.view(use.steps, -1) for own in statistics[:2]), *spare]


def _once(use: Use) -> list[Tensor]:
    """Serve an operation that is the same at every step, and whose result is written to later."""
    return [y.expand(use.steps, *y.shape) for y in use.apply(lambda x: x)]


def _drawn(use: Use) -> list[Tensor]:
    """Serve `rand`, `randn` and `randint`, whose last argument is a shape."""
    *others, shape = use.args
    return [use.operator.op(*others, [use.steps, *shape], **use.kwargs)]


def _mapped(use: Use) -> list[Tensor]:
    stacked = {id(x): x for x in use.tensors if id(x) in use.stacked}

    def step(*frames: Tensor) -> list[Tensor]:
        given = dict(zip(stacked, frames, strict=True))
        return use.apply(lambda x: given.get(id(x), x))

    return torch.vmap(step)(*stacked.values())


def looped(use: Use, after: Callable[[int, list[Tensor]], None] | None = None) -> list[Tensor]:
    """Apply the operator to each step in turn.

    Args:
        after: Is given the number and the results of each.
    """
    if use.operator.name in VIEWS:  # a write to it would be lost
        raise NotImplementedError(f"{use.operator.name} has no rule for many steps")
    written, steps = use.operator.written(use.args, use.kwargs), []
    frames = {id(x): x.unbind() for x in use.tensors if id(x) in use.stacked}
    frames |= {id(x): tuple(map(Tensor.clone, frames[id(x)])) for x in written}
    for k in range(use.steps):
        steps.append(use.apply(lambda x: frames[id(x)][k] if id(x) in frames else x))  # noqa: B023
        if after:
            after(k, steps[-1])
    results = [*map(torch.stack, zip(*steps, strict=True))]
    return [*map(Tensor.copy_, written, results)] or results


def _candidates(use: Use) -> list[Rule]:
    operator, tensors = use.operator, use.tensors
    if operator.name in ("rand", "randn", "randint") and not tensors:
        return [_drawn]
    if operator.is_random:
        takes_shape = bool(tensors) and all(id(x) in use.stacked for x in tensors)
        return [_elementwise] if operator.pure in _RANDOM_ELEMENTS and takes_shape else []
    if not any(id(x) in use.stacked for x in tensors):
        return [_once]
    if operator.name in _RESHAPING and use.args[0].dtype == use.results[0].dtype:
        return [_reshaped]
    if operator.name in ("_is_all_true", "_is_any_true"):
        return [_of_truth]
    if operator.name in _CHOOSING and len(use.args) == 1:
        return [_chosen_of_all]
    if _has_other_gradient_under_vmap(use):
        return []
    if operator.is_batch_norm:
        return [_batch_norm, _mapped]
    if operator.name == "_scaled_dot_product_flash_attention_for_cpu":
        return [_attended]
    if operator.name in ("select", "slice") and len(use.args) > 1 and not use.kwargs:
        return [_cut]
    if operator.name in ("sum", "mean") and len(use.args) == 1 and not use.kwargs:
        return [_reduced]
    if operator.name == "mse_loss" and not use.kwargs:
        return [_squared_error, _mapped]
    if operator.name in _SPLITTING:
        return [_split]
    if operator.pure in _COPYING or torch.Tag.pointwise in operator.op.tags:
        rule = _clamped if operator.name == "clamp" else _elementwise
        return [] if _has_weak_scalars(use) else [rule, _mapped]
    return [_pooled, _mapped] if operator.name in _POOLING and tensors[0].is_cpu else [_mapped]


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(found, expected)
    gap = torch.finfo(expected.dtype).eps ** 0.4 * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, gap, equal_nan=True)


def _serves(rule: Rule, use: Use) -> bool:
    """Whether a rule gives results of the right kind for the first and the last step.

    Those of `vmap` must also be the loop's, since a few of its rules mix the steps.
    """

    if rule is _mapped and not has_batching_rule(use.operator.op):
        return False

    def trial() -> Use:
        copies = {id(x): x.detach()[[0, -1]] for x in use.tensors if id(x) in use.stacked}
        arguments = use.changed(lambda x: copies.get(id(x), x))
        return Use(use.operator, *arguments, {*map(id, copies.values())}, 2, use.results)

    with torch.no_grad():
        try:
            found = rule(trial())
            kinds = [(y.shape, y.dtype) for y in found]
            if kinds != [((2, *y.shape), y.dtype) for y in use.results]:
                return False
            if rule is not _mapped or use.operator.is_view or "empty" in use.operator.name:
                return True
            return all(map(_agree, found, looped(trial())))
        except (RuntimeError, IndexError, ValueError):
            return False


def rule_for(use: Use) -> Rule:
    """Return the quickest rule for all uses that have these shapes and dtypes."""
    rules = (rule for rule in _candidates(use) if use.operator.is_random or _serves(rule, use))
    return next(rules, looped)
