"""The streaming kernel: one step of a few rows, straight from the weights, with no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.ops.cpu import kernel
from torchnerv.ops.cpu.activations import sigmoid, tanh
from torchnerv.ops.cpu.job import Address, require, take_number
from torchnerv.ops.cpu.matmul import dot_products
from torchnerv.ops.cpu.vector import lanes, load, store
from torchnerv.ops.cpu.view import reshaped
from torchnerv.ops.gru.cpu.schedule import THREAD_WORK
from torchnerv.ops.gru.slots import N, R, Z


class Step(NamedTuple):
    batch: int
    inputs: int
    hidden: int
    units: int  # of each thread
    reset_after: int
    # Contiguous tensors, by address alone: describing them in Python would take longer than a step.
    input: Address
    hx: Address
    w_ih: Address
    w_hh: Address
    b_ih: Address  # 0 if absent
    b_hh: Address
    h_next: Address
    products: Address  # scratch for W_i x and W_h h, [2, gate, B, H]


def step(job: Step) -> None:
    batch, hidden, start = job.batch, job.hidden, take_number(job) * job.units
    own = slice(start, start + job.units)
    x, hx = reshaped(job.input, (batch, job.inputs)), reshaped(job.hx, (batch, hidden))
    w_ih, w_hh = (
        reshaped(job.w_ih, (3, hidden, job.inputs)),
        reshaped(job.w_hh, (3, hidden, hidden)),
    )
    b_ih, b_hh = reshaped(job.b_ih, (3, hidden))[:, own], reshaped(job.b_hh, (3, hidden))[:, own]
    products, h_next = reshaped(job.products, (2, 3, batch, hidden)), reshaped(job.h_next, hx.shape)
    gi, gh = products[0, :, :, own], products[1, :, :, own]

    for gate in range(3):
        dot_products(gi[gate], x, w_ih[gate, own])
        dot_products(gh[gate], hx if gate < N or job.reset_after else gi[R], w_hh[gate, own])
        for i in range(batch):
            for j in range(0, gi.shape[2], lanes(gi)):
                from_input = load(gi[gate, i], j) + load(b_ih[gate], j)
                from_state = load(gh[gate, i], j) + load(b_hh[gate], j)
                h = load(hx[i, own], j)
                if gate == N:
                    scaled = load(gi[R, i], j) * from_state if job.reset_after else from_state
                    n = tanh(from_input + scaled)
                    store(h_next[i, own], j, n + load(gi[Z, i], j) * (h - n))
                elif gate == Z or job.reset_after:
                    store(gi[gate, i], j, sigmoid(from_input + from_state))
                else:
                    store(gi[R, i], j, sigmoid(from_input + from_state) * h)


def launch(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    reset_after: bool,
) -> Tensor:
    """The next state `[1, B, H]`, from `input` `[1, B, I]` and `hx` `[1, B, H]`."""
    (_, batch, inputs), hidden, dtype = input.shape, hx.shape[2], hx.dtype
    gates = 3 * hidden
    input = require("input", input, (1, batch, inputs), dtype, contiguous=True)
    hx = require("hx", hx, (1, batch, hidden), dtype, contiguous=True)
    w_ih = require("weight_ih", w_ih, (gates, inputs), dtype, contiguous=True)
    w_hh = require("weight_hh", w_hh, (gates, hidden), dtype, contiguous=True)
    b_ih = None if b_ih is None else require("bias_ih", b_ih, (gates,), dtype)
    b_hh = None if b_hh is None else require("bias_hh", b_hh, (gates,), dtype)
    h_next, products = torch.empty_like(hx), hx.new_empty(2 * batch * gates)

    # With the reset before the product, every unit needs all of r. One thread needs no barrier.
    useful = gates * (hidden + inputs) // THREAD_WORK if reset_after else 1
    threads = min(useful, torch.get_num_threads()) if useful > 1 else 1
    tensors = (input, hx, w_ih, w_hh, b_ih, b_hh, h_next, products)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    words = [batch, inputs, hidden, -(-hidden // threads), reset_after, *addresses]
    kernel.launch_words(step, words, dtype, threads)
    return h_next
