"""`Network` beside the step loops that one would write, forward plus backward, on a CPU.

python benchmarks/network.py
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from measure import Work, interleave, peak_bytes, print_table, processor, verdict
from torch import Tensor, nn
from workloads import cells

from torchnerv.nn import GRU, Add, Concat, Multiply, Network, Scale, Split

BATCH, WIDTH = 32, 256
Loop = Callable[[Tensor], Tensor]


def time_delay() -> tuple[Network, Loop]:
    """Four layers, each on three steps of the one below."""
    layers, connections = {}, {}
    for below, name in pairwise(["x", "a", "b", "c", "y"]):
        layers |= {
            f"{name}_in": Concat(),
            f"{name}_mix": nn.Linear(3 * WIDTH, WIDTH),
            name: nn.ReLU(),
        }
        connections[f"{name}_in"] = [f"{below}@-2", f"{below}@-1", below]
        connections |= {f"{name}_mix": f"{name}_in", name: f"{name}_mix"}

    def loop(x: Tensor) -> Tensor:
        pasts, outputs = {name: [torch.zeros_like(x[0])] * 2 for name in "abcy"}, []
        for value in x:
            for name, past in pasts.items():
                past.append(value)
                value = layers[f"{name}_mix"](torch.cat(past[-3:], 1)).relu()
            outputs.append(value)
        return torch.stack(outputs)

    return Network({"x": WIDTH}, layers, connections, "y"), loop


def peephole_step(layers: Any, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = layers.gates(torch.cat([x, h], 1)).chunk(4, 1)
    i, f = (i + layers.i_peep.weight * c).sigmoid(), (f + layers.f_peep.weight * c).sigmoid()
    c = f * c + i * g.tanh()
    return (o + layers.o_peep.weight * c).sigmoid() * c.tanh(), c


def peephole_lstm(backend: str = "auto") -> tuple[Network, Loop]:
    graph = {
        "join": (Concat(), ["x", "y@-1"]),
        "gates": (nn.Linear(2 * WIDTH, 4 * WIDTH), "join"),
        "part": (Split(4), "gates"),
        "g": (nn.Tanh(), "part.2"),
        "kept": (Multiply(), ["f", "c@-1"]),
        "new": (Multiply(), ["i", "g"]),
        "c": (Add(), ["kept", "new"]),
        "squashed": (nn.Tanh(), "c"),
        "y": (Multiply(), ["o", "squashed"]),
    }
    for gate, part, cell in (("i", 0, "c@-1"), ("f", 1, "c@-1"), ("o", 3, "c")):
        graph[f"{gate}_peep"] = Scale(WIDTH, 0.1), cell
        graph[f"{gate}_sum"] = Add(), [f"part.{part}", f"{gate}_peep"]
        graph[gate] = nn.Sigmoid(), f"{gate}_sum"
    layers, connections = ({name: entry[i] for name, entry in graph.items()} for i in (0, 1))
    net = Network({"x": WIDTH}, layers, connections, "y", backend=backend)

    def loop(x: Tensor) -> Tensor:
        h, c, outputs = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for frame in x:
            h, c = peephole_step(net.layers, frame, h, c)
            outputs.append(h)
        return torch.stack(outputs)

    return net, loop


def one_gru() -> tuple[Network, Loop]:
    gru = GRU(WIDTH, WIDTH)
    return Network({"x": WIDTH}, {"y": gru}, {"y": "x"}, "y"), lambda x: gru(x)[0]


CASES = {
    "time-delay network": (time_delay, 200, 3),
    "LSTM with peepholes": (peephole_lstm, 100, 1.4),
    "the same, stepped": (lambda: peephole_lstm("stepped"), 100, 1.4),
    "one GRU, beside the bare module": (one_gru, 100, 1 / 1.05),
}


def training(net: Network, run: Loop, steps: int) -> Work:
    x, cotangent = torch.randn(2, steps, BATCH, WIDTH)
    leaves = [x.requires_grad_(), *net.parameters()]
    return lambda: torch.autograd.grad(run(x), leaves, cotangent)


def products(net: Network, steps: int) -> Work:
    """As much arithmetic as the network's weights need, in products of the best shape."""
    weights = sum(p.numel() for p in net.parameters() if p.dim() == 2)
    x, square = torch.randn(steps * BATCH, WIDTH), torch.randn(WIDTH, WIDTH)
    result = torch.empty_like(x)
    return lambda: [torch.mm(x, square, out=result) for _ in range(3 * weights // WIDTH**2)]


def frames(rounds: int) -> list[list[str]]:
    """Time one frame of one row on one thread, beside the same step written by hand."""
    gru, lstm, norm = nn.GRUCell(64, 64), cells.ProjectedLSTM(64), cells.LayerNormGRU(64)
    elman = {"join": Concat(), "mix": (mix := nn.Linear(128, 64)), "h": nn.Tanh()}
    peepholes, _ = peephole_lstm()
    cases: dict[str, tuple[Network, Callable[..., object]]] = {
        "`torch.nn.GRUCell`": (Network({"x": 64}, {"h": gru}, {"h": ["x", "h@-1"]}, "h"), gru),
        "LSTM with a projection, one module": (lstm.network("auto"), lstm),
        "LayerNorm GRU, one module": (norm.network("auto"), norm),
        "Elman network, 3 layers": (
            Network({"x": 64}, elman, {"join": ["x", "h@-1"], "mix": "join", "h": "mix"}, "h"),
            lambda x, h: mix(torch.cat([x, h], 1)).tanh(),
        ),
        "LSTM with peepholes, 18 layers": (peepholes, partial(peephole_step, peepholes.layers)),
    }
    rows, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)
    for name, (net, step) in cases.items():
        x = torch.randn(1, 1, WIDTH if net is peepholes else 64)
        with torch.inference_mode():
            state = net.eval()(x)[1]
            by_hand = partial(step, x[0], *(value[0] for value in state.values()))
            ours, peer = interleave(
                {"net": partial(net, x, state), "hand": by_hand}, rounds
            ).values()
        row = [name, f"{1e6 * ours:.0f}", f"{1e6 * peer:.0f}", f"{ours / peer:.2f}"]
        rows.append([*row, verdict(ours <= 1.5 * peer)])
    torch.set_num_threads(threads)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, speeds, growth = parser.parse_args().rounds, [], []
    for name, (make, steps, target) in CASES.items():
        net, loop = make()

        def ours(x: Tensor, net: Network = net) -> Tensor:
            return net(x)[0]["y"]

        torch.testing.assert_close(ours(x := torch.randn(5, BATCH, WIDTH)), loop(x))
        work = {"ours": training(net, ours, steps), "loop": training(net, loop, steps)}
        own, peer, least = interleave(work | {"products": products(net, steps)}, rounds).values()
        speeds.append([name, steps, *(f"{time * 1e3:.0f}" for time in (own, peer, least))])
        speeds[-1] += [f"{peer / own:.2f}x", f"{target:.2f}x {verdict(peer / own >= target)}"]
        work = {"short": work["ours"], "long": training(net, ours, 10 * steps)}
        short, long = interleave(work, 5).values()
        ratios = long / short, peak_bytes(work["long"]) / peak_bytes(work["short"])
        growth.append([name, *(f"{ratio:.1f}x" for ratio in ratios), verdict(max(ratios) <= 12)])
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print_table(title, ["", "T", "ms", "peer ms", "products ms", "speed", "target"], speeds)
    print_table("One frame", ["", "µs", "by hand µs", "time", "target 1.5"], frames(rounds))
    print_table("At ten times T", ["", "time", "memory", "target 12x"], growth)


if __name__ == "__main__":
    main()
