from typing import NamedTuple

import pytest
import torch

from torchnerv.compiler.backends.cpu.primitives import kernel
from torchnerv.compiler.backends.cpu.primitives.functions import (
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
)
from torchnerv.compiler.backends.cpu.primitives.job import Real1, Real2
from torchnerv.compiler.backends.cpu.primitives.vector import lanes, load, store

TWINS = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.sigmoid, torch.erf]
TWINS += [lambda x: x.clamp(min=1), lambda x: x.clamp(max=1)]


class Each(NamedTuple):
    x: Real1
    y: Real2


def each(job: Each) -> None:
    for j in range(0, len(job.x), lanes(job.x)):
        x = load(job.x, j)
        for k, y in enumerate(
            (exp(x), expm1(x), log(x), log1p(x), sigmoid(x), erf(x), maximum(1, x), minimum(x, 1))
        ):
            store(job.y[k], j, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_errors_from_the_smallest_numbers_to_the_largest(dtype):
    info = torch.finfo(dtype)
    ends = torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log()
    sizes = torch.cat(
        [torch.linspace(*ends, 100_003, dtype=ends.dtype).exp(), torch.linspace(0, 800, 100_003)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([1, -1, torch.inf, -torch.inf, torch.nan])]).to(
        dtype
    )
    y = x.new_empty(len(TWINS), len(x))
    kernel.launch(each, Each(x, y), dtype, 1)
    for found, twin in zip(y, TWINS, strict=True):
        expected = twin(x.double()).to(dtype)
        torch.testing.assert_close(
            found, expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True
        )
