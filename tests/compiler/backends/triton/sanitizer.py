"""Checks each access that a kernel makes in Triton's interpreter, which itself checks none.

The interpreter runs one program after another, each as a single thread. So it would give right
results for a kernel that on a GPU reads outside its tensors, lacks a barrier, or has a race.
"""

import ctypes
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from torchnerv.compiler.backends.triton import buffers
from torchnerv.compiler.backends.triton.code import Code
from torchnerv.compiler.backends.triton.kernel import TritonKernel

LOAD, STORE, ADDITION = range(3)


def span_of(tensor):
    last = sum((size - 1) * n for size, n in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class Launch:
    """Knows when each address was last used. The clock ticks at each barrier and each program."""

    def __init__(self, tensors):
        self.spans, self.storages = [(x, *span_of(x)) for x in tensors if x.numel()], {}
        self.clock, self.program, self.program_start = 0, None, 0

    def _find(self, addresses, itemsize):
        """Return the bytes of the addresses' storage, their history, and the offsets in them."""
        assert not (addresses % itemsize).any(), "an access is misaligned"
        low, high = addresses.min(), addresses.max() + itemsize
        owners = [x for x, start, stop in self.spans if start <= low and high <= stop]
        assert owners, "an access is out of bounds"
        storage = owners[0].untyped_storage()
        if (start := storage.data_ptr()) not in self.storages:
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(start))
            self.storages[start] = memory, np.zeros((3, len(memory)), np.int32)
        memory, history = self.storages[start]
        return memory[: len(memory) // itemsize * itemsize], history, addresses - start

    def access(self, kind, pointers, mask, values=None):
        """Check an access before it is made. Only a store has `values`."""
        if builder.grid_idx != self.program:
            self.clock += 1
            self.program, self.program_start = builder.grid_idx, self.clock
        addresses, mask = np.broadcast_arrays(pointers.data.astype(np.int64), mask.data != 0)
        if not mask.any():
            return
        itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        memory, history, places = self._find(addresses[mask], itemsize)
        changed = places
        if values is not None:  # all parts of a row may store one value, which is no race
            new = np.broadcast_to(values.data, mask.shape)[mask].view(f"u{itemsize}")
            changed = places[memory.view(new.dtype)[places // itemsize] != new]
        times = history[:, changed][[k for k in range(3) if k != kind or kind == STORE]]
        assert not (times == self.clock).any(), "a barrier is missing"
        assert not ((times > 0) & (times < self.program_start)).any(), "two programs race"
        history[kind, places] = self.clock


@contextmanager
def sanitized():
    """Within it, the backend's accesses are checked, and its new memory is full of NaNs.

    It gives the list of the kernels that have been launched.
    """
    launch, load, store = Code.launch, builder.create_masked_load, builder.create_masked_store
    add, launches, in_table = builder.create_atomic_rmw, [], []

    def checked_launch(code, grid, arguments):
        tensors = [arguments[name] for name, dtype in code.parameters.items() if dtype]
        if code.name == "fill":
            in_table[:] = tensors
        launches.append(Launch(in_table if "table" in code.parameters else tensors))
        launch(code, grid, arguments)
        launches[-1] = code

    def checked_load(pointers, mask, *rest):
        launches[-1].access(LOAD, pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        launches[-1].access(STORE, pointers, mask, value)
        return store(pointers, value, mask, *rest)

    def checked_add(operation, pointers, value, mask, *rest):
        launches[-1].access(ADDITION, pointers, mask)
        return add(operation, pointers, value, mask, *rest)

    def barrier():
        launches[-1].clock += 1

    def poisoned(allocate):
        return lambda *arguments: allocate(*arguments).fill_(255)

    with ExitStack() as stack:
        for owner, name, replacement in (
            (Code, "launch", checked_launch),
            (builder, "create_masked_load", checked_load),
            (builder, "create_masked_store", checked_store),
            (builder, "create_atomic_rmw", checked_add),
            (builder, "create_barrier", barrier),
            (buffers, "scratch_for", poisoned(buffers.scratch_for)),
            (buffers, "new_buffer", poisoned(buffers.new_buffer)),
            (TritonKernel, "new_tape", poisoned(TritonKernel.new_tape)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        yield launches
