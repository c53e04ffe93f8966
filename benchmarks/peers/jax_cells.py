"""The benchmark's cells under `jax.lax.scan`, with the input's products taken out of the scan."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.nn import relu, sigmoid
from measure import Work
from workloads import cells

Weights = dict[str, jax.Array]
Parts = tuple[jax.Array, Callable[..., tuple[jax.Array, ...]]]  # the projected input, and a step


def _gates(w: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    for_input, for_state = jnp.split(w["gates.weight"].T, 2)
    return x @ for_input + w["gates.bias"], for_state


def projected_lstm(w: Weights, x: jax.Array) -> Parts:
    (projected, for_state), (p_i, p_f, p_o) = _gates(w, x), w["peepholes"]

    def step(frame: jax.Array, h: jax.Array, c: jax.Array) -> tuple[jax.Array, ...]:
        i, f, g, o = jnp.split(frame + h @ for_state, 4, 1)
        c = sigmoid(f + p_f * c) * c + sigmoid(i + p_i * c) * jnp.tanh(g)
        return (sigmoid(o + p_o * c) * jnp.tanh(c)) @ w["projection.weight"].T, c

    return projected, step


def layer_norm_gru(w: Weights, x: jax.Array) -> Parts:
    def normed(name: str, rows: jax.Array) -> jax.Array:
        y = rows @ w[f"{name}.0.weight"].T
        y = (y - y.mean(-1, keepdims=True)) * jax.lax.rsqrt(y.var(-1, keepdims=True) + 1e-5)
        return y * w[f"{name}.1.weight"] + w[f"{name}.1.bias"]

    def step(frame: jax.Array, h: jax.Array) -> tuple[jax.Array, ...]:
        x_r, x_z, x_n = jnp.split(frame, 3, 1)
        h_r, h_z, h_n = jnp.split(normed("from_state", h), 3, 1)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        return ((1 - z) * jnp.tanh(x_n + r * h_n) + z * h,)

    return normed("from_input", x), step


def light_gru(w: Weights, x: jax.Array) -> Parts:
    projected, for_state = _gates(w, x)

    def step(frame: jax.Array, h: jax.Array) -> tuple[jax.Array, ...]:
        z, n = jnp.split(frame + h @ for_state, 2, 1)
        return (sigmoid(z) * h + (1 - sigmoid(z)) * relu(n),)

    return projected, step


def leaky_rnn(w: Weights, x: jax.Array) -> Parts:
    def step(frame: jax.Array, h: jax.Array) -> tuple[jax.Array, ...]:
        return (0.9 * h + 0.1 * jnp.tanh(frame + h @ w["from_state.weight"].T),)

    return x @ w["from_input.weight"].T + w["from_input.bias"], step


TWINS = {
    cells.ProjectedLSTM: projected_lstm,
    cells.LayerNormGRU: layer_norm_gru,
    cells.LightGRU: light_gru,
    cells.LeakyRNN: leaky_rnn,
}


def scanned(cell: cells.Cell, shape: tuple[int, ...]) -> Work:
    """Forward and backward in one compiled call, once that is seen to compute the same."""

    def run(w: Weights, x: jax.Array) -> jax.Array:
        projected, step = TWINS[type(cell)](w, x)

        def turn(state: Any, frame: jax.Array) -> Any:
            state = step(frame, *state)
            return state, state[0]

        return jax.lax.scan(turn, (jnp.zeros_like(x[0]),) * cell.states, projected)[1]

    @jax.jit
    def both(w: Weights, x: jax.Array, cotangent: jax.Array) -> Any:
        outputs, backward = jax.vjp(run, w, x)
        return outputs, backward(cotangent)

    weights = {name: jnp.asarray(p.detach().numpy()) for name, p in cell.named_parameters()}
    x, cotangent = torch.randn(2, *shape)
    arguments = weights, jnp.asarray(x.numpy()), jnp.asarray(cotangent.numpy())
    np.testing.assert_allclose(both(*arguments)[0][:5], cell.loop(x[:5]).detach(), atol=1e-4)
    return lambda: jax.block_until_ready(both(*arguments))
