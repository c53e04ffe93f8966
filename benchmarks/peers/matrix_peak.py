"""Large float32 products by each means at hand. The fastest is the host's matrix peak."""

from array import array
from collections.abc import Callable
from pathlib import Path

import torch

from torchnerv.compiler.backends.cpu.primitives import machine_code, sync, threads
from torchnerv.compiler.backends.cpu.primitives.matmul import matmul, packed_shape
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, loop
from torchnerv.compiler.backends.cpu.primitives.views import Words

SIDE = 1536
FLOPS = 2 * SIDE**3
_BLOCK = 192  # the tile works on blocks that stay in a core's cache, which is its best case


def _write_products(address: Int) -> None:
    words = Words(address)
    repeats, c, a, packed = words.integer(), *(words.view(torch.float32, 3) for _ in range(3))
    thread = sync.take_number(words.address_of_next())
    for _ in loop(repeats):
        matmul(c[thread], a[thread], packed[thread], True, 0)


def _tile() -> Callable[[], None]:
    count, square = torch.get_num_threads(), (_BLOCK, _BLOCK)
    arrays = [torch.randn(count, *shape) for shape in (square, square, packed_shape(*square, 4))]
    matmul.link(torch.float32)
    key = f"matrix peak {machine_code.fingerprint(Path(__file__).parent)}"
    function = machine_code.native_function(key, _write_products)

    def run() -> None:
        views = (word for x in arrays for word in (x.data_ptr(), *x.shape, *x.stride()))
        words = array("q", [(SIDE // _BLOCK) ** 3 // count, *views, 0])
        threads.run(function, words, count)

    return run


def candidates() -> dict[str, Callable[[], object]]:
    """Functions that each do `FLOPS` operations."""
    a, b, c = torch.randn(3, SIDE, SIDE)
    found = {
        "torch.mm": lambda: torch.mm(a, b, out=c),
        "tile": _tile(),
    }
    if torch.backends.mkldnn.is_available():
        found["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return found
