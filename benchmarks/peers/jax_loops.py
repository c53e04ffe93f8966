"""The benchmark's loops under `jax.lax.scan`, with the inputs' products lifted out by hand.

Each takes its loop's `init` and `xs`, the tensors that its step closes over, and a random key.
"""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax, nn, random
from measure import Work
from torch.utils._pytree import tree_leaves, tree_map
from workloads import loops


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def lstm(w, projected, h, c):
    i, f, g, o = jnp.split(projected + h @ w["cell.weight_hh"].T, 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def lstm_inputs(w, xs):
    return xs @ w["cell.weight_ih"].T + w["cell.bias_ih"] + w["cell.bias_hh"]


def gru(w, projected, h):
    x_r, x_z, x_n = jnp.split(projected + w["cell.bias_ih"], 3, -1)
    h_r, h_z, h_n = jnp.split(h @ w["cell.weight_hh"].T + w["cell.bias_hh"], 3, -1)
    n = jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
    return n + nn.sigmoid(x_z + h_z) * (h - n)


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 25 * jnp.abs(v)) ** 2,))


def spiking(init, xs, w, _):
    def step(v, current):
        v = decay * v + current
        fired = spike(v - 1)
        return v - lax.stop_gradient(fired), fired

    decay = jnp.clip(w["decay"], 0, 1)
    return lax.scan(step, init, xs)


def policy_lstm(init, xs, w, _):
    def step(state, x):
        keep = ~x[1][:, None]
        state = lstm(w, x[0], state[0] * keep, state[1] * keep)
        return state, state[0]

    return lax.scan(step, init, (lstm_inputs(w, xs["seen"]), xs["done"]))


def advantages(init, xs, w, _):
    def step(later, x):
        later = x[0] + 0.99 * 0.95 * (1 - x[1]) * later
        return later, later

    return lax.scan(step, init, xs, reverse=True)


def slstm(init, xs, w, _):
    def step(state, x):
        h, c, n, m = state
        i, f, z, o = jnp.split(x + jnp.einsum("bhi,hio->bho", h, w["recurrent"]), 4, -1)
        top = jnp.maximum(kept := nn.log_sigmoid(f) + m, i)
        i, f = jnp.exp(i - top), jnp.exp(kept - top)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = nn.sigmoid(o) * c / n
        return (h, c, n, top), h

    return lax.scan(step, init, xs)


def zoneout_lstm(init, xs, w, key):
    def step(state, x):
        projected, (drop, zone) = x
        h, c = lstm(w, projected, state[0] * (drop < 0.8) / 0.8, state[1])
        return (h, jnp.where(zone < 0.1, state[1], c)), h

    noise = random.uniform(key, (len(xs), 2, *init[0].shape))
    return lax.scan(step, init, (lstm_inputs(w, xs), noise))


def world_model(init, xs, w, key):
    def step(state, x):
        a = state["z"].reshape(batch, -1) @ w["enter.0.weight"][:, :-6].T + x[0]
        a = nn.standardize(a, epsilon=1e-5) * w["enter.1.weight"] + w["enter.1.bias"]
        h = gru(w, nn.silu(a) @ w["cell.weight_ih"].T, state["h"])
        hidden = nn.silu(h @ w["posterior.0.weight"][:, :width].T + x[1])
        logits = linear(w, "posterior.2", hidden).reshape(state["z"].shape)
        odds, drawn = nn.softmax(logits), nn.one_hot((logits + x[2]).argmax(-1), logits.shape[-1])
        z = drawn + odds - lax.stop_gradient(odds)
        return {"h": h, "z": z}, (h, logits, z)

    batch, width = init["h"].shape
    acted = xs[0] @ w["enter.0.weight"][:, -6:].T + w["enter.0.bias"]
    seen = xs[1] @ w["posterior.0.weight"][:, width:].T + w["posterior.0.bias"]
    return lax.scan(step, init, (acted, seen, random.gumbel(key, (len(seen), *init["z"].shape))))


def liquid(init, xs, w, _):
    def step(v, x):
        for _ in range(6):
            open_ = weight * nn.sigmoid(w["slope"] * (v[..., None] - w["middle"]))
            v = (3 * v + (open_ * w["reversal"]).sum(1) + x) / (3 + open_.sum(1))
        return v, v

    weight = nn.softplus(w["weight"])
    return lax.scan(step, init, xs)


def kalman(init, xs, w, _):
    def step(state, seen):
        mean, cov = state[0] @ move.T, move @ state[1] @ move.T + jnp.diag(noise[:4])
        error = (seen - mean @ look.T)[..., None]
        spread = look @ cov @ look.T + jnp.diag(noise[4:])
        gain = jnp.linalg.solve(spread, look @ cov).mT
        score = jnp.linalg.slogdet(spread)[1] + (error.mT @ jnp.linalg.inv(spread) @ error).ravel()
        return (mean + (gain @ error)[..., 0], cov - gain @ look @ cov), score

    move, look, noise = w["move"], w["look"], jnp.exp(w["noise"])
    return lax.scan(step, init, xs)


def crf(init, xs, w, _):
    def step(score, emitted):
        return nn.logsumexp(score[:, :, None] + w["transitions"], 1) + emitted, None

    return lax.scan(step, init, xs)


def viterbi(init, xs, w, _):
    def step(score, emitted):
        paths = score[:, :, None] + w["transitions"]
        return paths.max(1) + emitted, paths.argmax(1)

    return lax.scan(step, init, xs)


def backtrace(init, xs, w, _):
    def step(tag, came_from):
        return jnp.take_along_axis(came_from, tag[:, None], 1)[:, 0], tag

    return lax.scan(step, init, xs, reverse=True)


def biquad(init, xs, w, _):
    def step(state, x):
        y = b[0] * x + state[0]
        return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y

    a, b = w["a"], w["b"]
    return lax.scan(step, init, xs)


def buckets(init, xs, w, _):
    def step(state, day):
        (snow, soil, ground), (rain, heat, thirst) = state, day.T
        snow = snow + rain * (heat < 0)
        melt = jnp.minimum(snow, 3 * jnp.maximum(heat, 0))
        water = rain * (heat >= 0) + melt
        runoff = water * jnp.minimum((soil / w["capacity"]) ** w["shape"], 1)
        soil = jnp.maximum(soil + water - runoff - thirst * soil / w["capacity"], 1e-3)
        flow = drain * (ground + runoff)
        return (snow - melt, soil, ground + runoff - flow), flow

    drain = nn.sigmoid(w["drain"])
    return lax.scan(step, init, xs)


def selective_scan(init, xs, w, _):
    def step(h, x):
        u, delta, write, read = x
        delta = nn.softplus(delta)[..., None]
        h = jnp.exp(-delta * rates) * h + delta * write[:, None] * u[..., None]
        return h, jnp.einsum("bdn,bn->bd", h, read)

    rates = jnp.exp(w["rates"])
    return lax.scan(step, init, xs)


def delta_rule(init, xs, w, _):
    def step(memory, x):
        key = x[1] / jnp.maximum(jnp.linalg.norm(x[1], axis=-1, keepdims=True), 1e-12)
        error = x[2] - jnp.einsum("bhvk,bhk->bhv", memory, key)
        memory = memory + jnp.einsum("bhv,bhk->bhvk", nn.sigmoid(x[3]) * error, key)
        return memory, jnp.einsum("bhvk,bhk->bhv", memory, x[0])

    return lax.scan(step, init, xs)


def attention_decoder(init, xs, w, _):
    def step(h, projected):
        scores = jnp.einsum("bsw,bw->bs", w["memory"], linear(w, "ask", h)) / math.sqrt(width)
        weights = nn.softmax(jnp.where(w["padding"], -jnp.inf, scores))
        context = jnp.einsum("bs,bsw->bw", weights, w["memory"])
        h = gru(w, projected + context @ w["cell.weight_ih"][:, width:].T, h)
        return h, (h, weights)

    width = xs.shape[-1]
    return lax.scan(step, init, xs @ w["cell.weight_ih"][:, :width].T)


def runge_kutta(init, steps, w, _):
    def field(y):
        return linear(w, "field.2", jnp.tanh(linear(w, "field.0", y)))

    def step(y, _, dt=0.02):
        a = field(y)
        b = field(y + dt / 2 * a)
        c = field(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + field(y + dt * c))
        return y, y

    return lax.scan(step, init, length=steps)


def greedy_text(init, steps, w, _):
    def step(state, _):
        h = gru(w, projected[state[0]], state[1])
        token = linear(w, "score", h).argmax(-1)
        return (token, h), token

    projected = w["embed.weight"] @ w["cell.weight_ih"].T
    return lax.scan(step, init, length=steps)


def closed_over(step):
    """Return the tensors in a step's closure by their names, with the parameters of its modules."""
    found = {}
    for name, own in inspect.getclosurevars(step).nonlocals.items():
        if isinstance(own, torch.nn.Module):
            found |= dict(own.named_parameters(name))
        elif isinstance(own, torch.Tensor):
            found[name] = own
    return found


def scanned(name: str, case: loops.Loop) -> Work:
    """Return both passes under one `jit`, once they are seen to agree with the plain loop."""
    arguments = case.init, case.xs, closed_over(case.step)
    tensors = {id(x): x for x in tree_leaves(arguments) if x is not None}
    arrays = [jnp.asarray(x.detach().numpy()) for x in tensors.values()]
    trained = [list(tensors).index(id(x)) for x in case.trained]

    def run(own, arrays, key):
        known = dict(zip(tensors, arrays, strict=True))
        known |= zip(map(id, case.trained), own, strict=True)
        init, xs, w = tree_map(lambda x: known.get(id(x)), arguments)
        return jax.tree.leaves(globals()[name](init, case.options.get("length", xs), w, key))

    @jax.jit
    def both(arrays, key):
        if not trained:
            return run([], arrays, key)
        results, backward = jax.vjp(lambda own: run(own, arrays, key), [arrays[k] for k in trained])
        return results + backward([*map(jnp.cos, results)])[0]

    key = random.key(0)
    for found, expected in zip(both(arrays, key), loops.run(loops.plain_scan, case), strict=True):
        limit = np.inf if case.random else 0.02 * max(1, float(expected.detach().abs().max()))
        np.testing.assert_allclose(found, expected.detach(), atol=limit, err_msg=name)
    return lambda: jax.block_until_ready(both(arrays, key))
