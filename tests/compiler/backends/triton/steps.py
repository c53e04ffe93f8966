"""A cell for each way in which the backend runs a loop."""

import torch

from tests.loops.cases import leaf


def cell(kind, dtype=torch.float64):
    """Return a step, its width and its weights. Its `ys` go through a product after the loop."""
    width = {"registers": 260, "dot": 21, "graph": 300}[kind]
    gain, mix, out = (leaf(*shape, dtype=dtype) for shape in ([width], [width, width], [width, 3]))
    mix.data /= width**0.5
    out.data /= width**0.5

    def step(h, x):
        h = (x * gain + (h if kind == "registers" else h @ mix)).tanh()
        return h, (h, h @ out)

    return step, width, [gain, out] + [mix] * (kind != "registers")


KINDS = "registers", "dot", "graph"
