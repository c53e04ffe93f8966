"""Lets a kernel compute its own random numbers, from one key that is drawn for each frame.

Torch's generator on a CPU makes one number at a time, which can take longer than all the rest of a
step. And numbers that are drawn beforehand take memory until the backward pass has read them.

A key is the seed of a SplitMix64 generator (Steele, Lea and Flood, 2014). Its k-th number is a
function of the seed and k, so a kernel computes whole vectors of them, and again when it goes back.
"""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.leaves import Batch, Draw
from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.ir.values import Value, apply, index, make, rewrite

_FEWEST = 4  # numbers in a frame, from which a key costs less than they do
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64


def keys(shape: tuple[int, ...], *, generator: torch.Generator | None, **options: Any) -> Tensor:
    """Draw integers of which all 64 bits are random."""
    return torch.empty(shape, **options).random_(-(2**63), None, generator=generator)


def _uniform(key: Value, size: int, dtype: torch.dtype, skipped: int = 0) -> Value:
    """Return numbers in [0, 1) on the grid that `torch.rand` has."""
    bits = apply("scramble", key + (index((size,), 0) + (skipped + 1)) * _GOLDEN_GAMMA)
    if dtype == torch.float32:
        return (bits.cast(torch.int32) & 2**24 - 1).cast(dtype) * 2.0**-24
    return (bits & 2**53 - 1).cast(dtype) * 2.0**-53


def _normal(key: Value, size: int, dtype: torch.dtype) -> Value:
    """Return normal numbers by the transform of Box and Muller, as torch does."""
    radius = apply("sqrt", apply("log", 1 - _uniform(key, size, dtype)) * -2)
    return radius * apply("cos", _uniform(key, size, dtype, size) * (2 * math.pi))


# A kernel has no fast cosine in float64.
_FORMULAS = {
    (torch.rand, torch.float32): _uniform,
    (torch.rand, torch.float64): _uniform,
    (torch.randn, torch.float32): _normal,
}


def with_keyed_noise(lowered: Lowered) -> Lowered:
    """Return the loop that draws keys in the place of most of its random numbers."""
    draws, noises, formulas = list(lowered.draws), dict(lowered.noises), dict[Value, Value]()
    readers = Counter(number for number, _ in noises.values())
    for leaf, (number, batch) in lowered.noises.items():
        draw = draws[number]
        formula = _FORMULAS.get((draw.function, draw.dtype))
        if not formula or leaf.size < _FEWEST or readers[number] > 1:
            continue
        key = make("input", (), (), torch.int64, leaf.attr)
        formulas[leaf] = formula(key, leaf.size, leaf.dtype).reshape(leaf.shape)
        draws[number] = Draw(keys, (batch.size,) if batch else (), torch.int64, draw.generator)
        del noises[leaf]
        noises[key] = number, batch and Batch(0, 1, batch.size)
    if not formulas:
        return lowered
    script = [
        (rewrite([entry[0]], formulas)[entry[0]], entry[1]) if isinstance(entry, tuple) else entry
        for entry in lowered.script
    ]
    loop = lowered.loop.rewritten(formulas)
    return lowered._replace(loop=loop, draws=draws, noises=noises, script=script)
