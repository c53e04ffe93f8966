"""The table's entries for random numbers, as formulas on uniform or normal ones.

Those are drawn for all steps before the kernel runs, and are one more input to it, unless
`keyed_noise` then puts a key in their place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering import reductions as r
from torchnerv.compiler.frontend.lowering.leaves import Draw
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.searching import MOST_COMPARED, drawn_class
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import Value, apply, broadcast_shape, where, wide

_MOST_INTEGERS = 2**40  # so that a uniform float64 favours none of them by over 2**-13


def _noise(
    site: Site, function: Callable[..., Tensor], like: Rows | Sequence[int], generator: Any
) -> Rows:
    shape = like.shape if isinstance(like, Rows) else tuple(like)
    noise = Rows(site.leaves.noise(Draw(function, shape, site.dtype, generator)), None, site.leaves)
    return noise.with_batch(like.batch) if isinstance(like, Rows) else noise


def _plain(function: Callable[..., Tensor]) -> Entry:
    return lambda site, like, generator=None: _noise(site, function, like, generator)


def _uniform(site: Site, x: Rows, low: Any = 0, high: Any = 1, generator: Any = None) -> Rows:
    noise = _noise(site, torch.rand, x, generator)
    return site.map(lambda u, a, b: a + u * (b - a), noise, site.tensor(low), site.tensor(high))


def _normal(site: Site, *args: Any, generator: Any = None) -> Rows:
    """Lower `normal(mean, std)`, `normal(mean, std, size)` and `x.normal_(mean, std)`."""
    given: Any = (*args, *((0, 1) if site.in_place else (1, None))[len(args) - 1 :])
    like, mean, deviation = given if site.in_place else (given[2], *given[:2])
    mean, deviation = site.tensor(mean), site.tensor(deviation)
    like = broadcast_shape([mean.shape, deviation.shape]) if like is None else like
    site.leaves.require(deviation.value >= 0, or_fail=True)

    def formula(z: Value, mean: Value, deviation: Value) -> Value:
        return f.flat((mean + z * deviation).detach(), mean + deviation)

    return site.map(formula, _noise(site, torch.randn, like, generator), mean, deviation)


def _bernoulli(site: Site, x: Rows, chance: Any = None, generator: Any = None) -> Rows:
    chance = (0.5 if site.in_place else x) if chance is None else chance
    precise = isinstance(chance, Rows) and chance.dtype == torch.float64
    site = site._replace(dtype=torch.float64 if precise else torch.float32)
    own = site.tensor(chance)
    site.leaves.require((own.value >= 0) & (own.value <= 1), or_fail=True)
    return site.map(
        lambda u, p: f.flat((u < p).cast(u.dtype), p), _noise(site, torch.rand, x, generator), own
    )


def _exponential(site: Site, x: Rows, rate: Any = 1, generator: Any = None) -> Rows:
    """A uniform number may be 0, and half its least step is put in the place of that."""
    least = torch.finfo(site.dtype).eps / 4
    noise = _noise(site, torch.rand, x, generator)
    return site.map(lambda u, rate: -f.log(f.maximum(u, least)) / rate, noise, site.tensor(rate))


def _integers(site: Site, like: Any, *bounds: int, generator: Any = None) -> Rows:
    low, high = (0, *bounds)[-2:]
    if not isinstance(high, int) or high - low > _MOST_INTEGERS:
        raise f.NoFusedForm
    noise = _noise(site._replace(dtype=torch.float64), torch.rand, like, generator)
    span = site.leaves.number(high - low, torch.float64)
    start = site.leaves.number(low, torch.int64)
    return noise.like(apply("floor", noise.value * span).cast(torch.int64) + start)


def _multinomial(
    site: Site, x: Rows, samples: int, replacement: bool = False, generator: Any = None
) -> Rows:
    """Each class waits an exponential time at the rate of its weight, and the first one wins.

    For many samples that would take too many numbers, and each searches with only one.
    """
    if samples > 1 and not replacement:
        raise f.NoFusedForm
    x = x.like(x.value.cast(wide(x.dtype)))  # waits in half precision would often be equal
    total = x.value.sum(x.own_axes(-1))
    site.leaves.require(x.value >= 0, or_fail=True)
    site.leaves.require((total > 0) & (total < torch.inf), or_fail=True)
    if samples > 1 and samples * x.shape[-1] > MOST_COMPARED:
        precise = site._replace(dtype=torch.float64)
        noise = _noise(precise, torch.rand, (*x.shape[:-1], samples), generator).with_batch(x.batch)
        return noise.like(drawn_class(precise.tensor(x).value, noise.value))
    weights = x.unsqueeze(-2).expand((*x.shape[:-1], samples, -1))
    waits = _exponential(site._replace(dtype=x.dtype), weights, generator=generator).value
    speeds, axes = where(weights.value > 0, weights.value / waits, -1).detach(), [x.rank]
    return weights.like(r.with_position(speeds, axes, speeds.max(axes))[1]).without(axes)


ENTRIES: dict[str, Entry] = {
    **dict.fromkeys(("rand", "rand_like"), _plain(torch.rand)),
    **dict.fromkeys(("randn", "randn_like"), _plain(torch.randn)),
    "uniform": _uniform,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "randint": lambda site, *args, **options: _integers(site, args[-1], *args[:-1], **options),
    "randint_like": _integers,
    "multinomial": _multinomial,
}
