"""Makes a Triton kernel of generated source, and launches it."""

import hashlib
import linecache
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from torchnerv.compiler.backends.triton import cubin
from torchnerv.compiler.backends.triton.expressions import in_memory
from torchnerv.compiler.backends.triton.render import Source

Parameters = Mapping[str, torch.dtype | None]
"""The dtype of each argument that is a tensor, and None for each integer."""

_OPTIONS = {
    "num_stages": 1,  # a load must not be started before the step that stores its value
    "enable_fp_fusion": False,  # what the backward pass computes again must be equal, bit for bit
    "enable_reflect_ftz": False,
}


class Usage(NamedTuple):
    shared_bytes: int
    registers: int  # of each thread, like the bytes that found no room in them
    spilled_bytes: int


class Code:
    """One kernel. No argument's value specialises it, so it is compiled just once for a chip."""

    def __init__(self, name: str, source: Source, parameters: Parameters) -> None:
        self.name, self.source, self.parameters = name, source, parameters
        signature = ", ".join(
            key if dtype else f"{key}: tl.int64" for key, dtype in parameters.items()
        )
        self.text = "\n    ".join([f"def {name}({signature}):", *source.lines]) + "\n"

    @classmethod
    def of(cls, name: str, source: Source, parameters: Parameters, by_table: bool) -> "Code":
        """Return the kernel that takes those of the parameters that its source reads.

        Args:
            by_table: Whether it finds them in memory, and is given only the step's number `k`.
        """
        words = set(re.findall(r"\w+", "\n".join(source.lines)))
        if not by_table:
            return cls(name, source, {k: dtype for k, dtype in parameters.items() if k in words})
        reads = [
            f"{key} = tl.load(table + {k})"
            + (f".to(tl.pointer_type({in_memory(dtype)}))" if dtype else "")
            for k, (key, dtype) in enumerate(parameters.items())
            if key in words
        ]
        source = source._replace(lines=reads + source.lines)
        return cls(name, source, {"table": torch.int64, "k": None})

    @classmethod
    def filling_table(cls, parameters: Parameters) -> "Code":
        """Return the kernel that writes its arguments to memory, which no copy need wait for."""
        lines = [f"tl.store(table + {k}, {key}.to(tl.int64))" for k, key in enumerate(parameters)]
        return cls("fill", Source(lines, 1, 1, 0, 1), {"table": torch.int64, **parameters})

    @cached_property
    def _function(self) -> Any:
        from torchnerv.compiler.backends.triton import functions

        file = f"<torchnerv {hashlib.sha256(self.text.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = len(self.text), None, self.text.splitlines(True), file
        exec(compile(self.text, file, "exec"), names := dict(vars(functions)))
        return functions.triton.jit(names[self.name], do_not_specialize=list(self.parameters))

    def _options(self) -> dict[str, Any]:
        # Without a limit of its own, ptxas may spill to make room for programs that never come.
        return _OPTIONS | {"num_warps": self.source.warps, "maxnreg": 255}

    def compiled(self) -> Any:
        """Compile it for the current device, and return Triton's record of that."""
        examples = (dtype or 0 for dtype in self.parameters.values())
        return self._function.warmup(*examples, grid=(1,), **self._options())

    def usage(self) -> Usage:
        """Compile it, and return what it takes of the chip."""
        kernel = self.compiled()
        registers, stack = (
            cubin.largest(kernel.asm["cubin"], own) for own in (cubin.REGISTERS, cubin.STACK_BYTES)
        )
        return Usage(kernel.metadata.shared, registers, stack)

    def launch(self, grid: Sequence[int], arguments: Mapping[str, Any]) -> None:
        """Queue it on the current stream of the current device."""
        with np.errstate(all="ignore"):  # the interpreter computes with NumPy
            self._function[tuple(grid)](*(arguments[k] for k in self.parameters), **self._options())
