"""The table's entries for the operations that torch uses only on a GPU, in the place of several."""

from typing import Any

from torchnerv.compiler.frontend.lowering import draws
from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import Value, where


def _gates(site: Site, x: Rows, bias: Rows | None, count: int) -> list[Rows]:
    x = site.map(Value.__add__, x, bias) if bias else x
    (axis,), width = x.own_axes(-1), x.shape[-1] // count
    return [x.narrow(axis, k * width, (k + 1) * width) for k in range(count)]


def _lstm_cell(site: Site, x: Rows, h: Rows, c: Rows, b_ih: Any = None, b_hh: Any = None) -> Any:
    """Lower what `nn.LSTMCell` does after its two products."""
    both = site.map(Value.__add__, *_gates(site, x, b_ih, 1), h)
    *gates, o = _gates(site, both, b_hh, 4)
    c = site.map(lambda c, i, k, g: f.sigmoid(k) * c + f.sigmoid(i) * f.tanh(g), c, *gates)
    return site.map(lambda o, c: f.sigmoid(o) * f.tanh(c), o, c), c, None


def _gru_cell(site: Site, x: Rows, by_h: Rows, h: Rows, b_ih: Any = None, b_hh: Any = None) -> Any:
    """Lower what `nn.GRUCell` does after its two products."""

    def formula(h: Value, *gates: Value) -> Value:
        i_r, i_z, i_n, h_r, h_z, h_n = gates
        n = f.tanh(i_n + f.sigmoid(i_r + h_r) * h_n)
        return n + f.sigmoid(i_z + h_z) * (h - n)

    return site.map(formula, h, *_gates(site, x, b_ih, 3), *_gates(site, by_h, b_hh, 3)), None


def _dropout(site: Site, x: Rows, chance: Any, train: bool | None) -> Any:
    if train is False:
        raise f.NoFusedForm
    noise, chance = draws.ENTRIES["rand_like"](site, x), site.tensor(chance)
    assert isinstance(noise, Rows)
    kept = site.map(lambda u, p: u >= p, noise, chance)
    scale = site.map(lambda p: where(p < 1, 1 / (1 - p), 0), chance)
    return site.map(lambda x, kept, scale: x * kept.cast(x.dtype) * scale, x, kept, scale), kept


ENTRIES: dict[str, Entry] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "native_dropout": _dropout,
}
