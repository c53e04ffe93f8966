"""Runs small kernels that tests write."""

from array import array
from itertools import count

import torch

from torchnerv.compiler.backends.cpu.primitives import machine_code
from torchnerv.compiler.backends.cpu.primitives.views import Words

_names = count()


def compiled(write, *examples):
    """Return `write` as a function of such tensors and integers. It is kept out of the cache."""

    def emit(address):
        words = Words(address)
        write(
            *(
                words.view(x.dtype, x.ndim) if torch.is_tensor(x) else words.integer()
                for x in examples
            )
        )

    def run(*args):
        words = array("q")
        for x in args:
            words.extend((x.data_ptr(), *x.shape, *x.stride()) if torch.is_tensor(x) else [x])
        function(words.buffer_info()[0])

    name = f"test_{next(_names)}"
    function = machine_code.load(name, machine_code.compile_object(name, emit))
    return run
