"""Large float32 products by each means at hand. The fastest is the host's matrix peak."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.primitives import kernel, memory
from torchnerv.compiler.backends.cpu.primitives.job import Real3, take_number
from torchnerv.compiler.backends.cpu.primitives.matmul import matmul, packed_shape

SIDE = 1536
FLOPS = 2 * SIDE**3
_BLOCK = 192  # the tile works on blocks that stay in a core's cache, which is its best case


class Products(NamedTuple):
    repeats: int
    c: Real3
    a: Real3
    packed: Real3


def products(job: Products) -> None:
    thread = take_number(job)
    for _ in range(job.repeats):
        matmul(job.c[thread], job.a[thread], job.packed[thread], True)


def candidates() -> dict[str, Callable[[], object]]:
    """Functions that each do `FLOPS` operations."""
    threads, square = torch.get_num_threads(), (_BLOCK, _BLOCK)
    shapes = (square, square, packed_shape(*square, 4))
    job = Products(
        (SIDE // _BLOCK) ** 3 // threads,
        *(memory.zeros((threads, *s), torch.float32).normal_() for s in shapes),
    )
    a, b, c = torch.randn(3, SIDE, SIDE)
    found = {
        "torch.mm": lambda: torch.mm(a, b, out=c),
        "tile": lambda: kernel.launch(products, job, torch.float32, threads),
    }
    if torch.backends.mkldnn.is_available():
        found["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return found
