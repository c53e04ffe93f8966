"""Calls that use each part of the CPU backend on several threads, and check their own results."""

from array import array
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from tests.helpers import threads
from tests.loops.cases import as_step, compare, divided_as, leaf, vectors_across_rows
from torchnerv.compiler.backends.cpu import pauses
from torchnerv.compiler.backends.cpu.primitives import machine_code, sync
from torchnerv.compiler.backends.cpu.primitives import threads as pool
from torchnerv.compiler.backends.cpu.primitives.scalars import I64, Int, builder, stack_slot
from torchnerv.compiler.backends.cpu.primitives.views import View, Words
from torchnerv.ops.binary import reference
from torchnerv.ops.binary.cpu import launch


def gru():
    """Two teams of two threads share the products, and pause between the chunks."""
    cell, lengths = nn.GRUCell(7, 32), torch.arange(19) % 6
    h, xs = leaf(19, 32, dtype=torch.float32), leaf(5, 19, 7, dtype=torch.float32)
    with (
        vectors_across_rows(False),
        divided_as(2, 2, 2, 3),
        patch.object(pauses, "MILLISECONDS", 0),
    ):
        compare(as_step(cell), h, xs, cell.parameters(), lengths=lengths)


def library_functions():
    """Vectors go across the rows, and float64 takes its functions from the C library."""
    gain = leaf(1)

    def step(h, x):
        rounded = x.floor() + x.ceil() + x.round() + x.trunc() + x.fmod(0.7)
        powers = 2**h + 10**h + (1 + x * x) ** h
        return (gain * h + x).sin() * (gain * h + x).cos(), rounded + powers + x.atan() + x.erf()

    with vectors_across_rows(True), divided_as(2, 1, 1, 3):
        compare(step, leaf(11, 1), leaf(4, 11, 1), [gain])


def sorting():
    """Two threads sort rows with and without ties, by the network, by partitions and by a heap."""

    def step(h, x):
        h = (h + x).sort(stable=True).values
        return h, (h.round().topk(9).indices, h.topk(1).indices)

    with vectors_across_rows(False), divided_as(2, 1, 1, 3), torch.no_grad():
        compare(step, leaf(3, 70, dtype=torch.float32), leaf(3, 3, 70, dtype=torch.float32))


def short_filter():
    """Its carry is in a register, its sequences are transposed, and its tape is made again."""
    gain, xs = leaf(1, dtype=torch.float32), leaf(9, 11, dtype=torch.float32)

    def step(h, x):
        return (h := 0.5 * gain * h + gain * x), h

    with vectors_across_rows(True), divided_as(2, 1, 1, 6):
        compare(step, leaf(9, dtype=torch.float32), xs, [gain], dim=1, reverse=True)


def convolution():
    window = reference.Window((3, 3), (1, 1), (1, 1), (1, 1), 1)
    x, bits = torch.randn(2, 37, 7, 6), reference.pack(torch.randn(75, 37, 3, 3))
    x, scale, bias = ((4 * tensor).round() for tensor in (x, *torch.randn(2, 75)))
    with threads(3), patch.multiple(launch, _LEAST_WORK=1, _plan=launch._plan.__wrapped__):
        found = launch.conv2d(x, bits, scale, bias, window)
    assert torch.equal(found, reference.conv2d(x, bits, scale, bias, window))


def binary_convolution():
    """Its filters are so long that the running totals are emptied on the way."""
    window = reference.Window((3, 3), (1, 1), (1, 1), (1, 1), 1)
    bits = reference.pack(torch.randn(75, 101, 3, 3))
    for dtype, planar in [(torch.float32, False), (torch.float32, True), (torch.float64, True)]:
        given = torch.randn(2, 101, 7, 6, dtype=dtype), bits, *torch.randn(2, 75, dtype=dtype)
        with threads(3), patch.multiple(launch, _LEAST_WORK=1, _plan=launch._plan.__wrapped__):
            found = launch.conv2d(*given, window, True, planar)
        assert torch.equal(found, reference.conv2d(*given, window, True))


def exchange():
    """Two threads each write a number, meet at a barrier, and read the other's.

    The numbers pass through a stack frame of many pages, which Windows has a function for.
    """

    def emit(address):
        words = Words(address)
        numbers, index = words.view(torch.int64, 2), words.integer()
        thread, counter = sync.take_number(words.address_of_next()), words.address_of_next()
        start = Int(builder().ptrtoint(stack_slot(I64, 4096), I64))
        frame = View(start, torch.int64, [4096], [8])
        frame[index * thread] = 10 + thread
        numbers[0, thread] = frame[index * thread * thread].item()
        sync.barrier(counter, Int(2))
        numbers[1, thread] = numbers[0, 1 - thread].item()

    numbers = torch.zeros(2, 2, dtype=torch.int64)
    job = array("q", [numbers.data_ptr(), *numbers.shape, *numbers.stride(), 4095, 0, 0, 0, 0])
    key = f"exchange {machine_code.fingerprint(Path(__file__).parent)}"
    pool.run(machine_code.native_function(key, emit), job, 2)
    assert numbers.tolist() == [[10, 11], [11, 10]]


ALL = [gru, library_functions, short_filter, sorting, convolution, binary_convolution, exchange]
