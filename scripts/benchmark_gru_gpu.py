"""The GRU's backends on a GPU beside their peers, with the targets that they should meet.

python scripts/benchmark_gru_gpu.py [--dtype bfloat16]
"""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import gru_peers
import torch
from measure import interleave, peak_bytes, print_table, verdict

from torchnerv.nn import GRU

Work = Callable[[], object]


class Shape(NamedTuple):
    steps: int
    batch: int
    hidden: int  # and input

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = [Shape(128, 128, 256), Shape(50, 50, 512), Shape(1024, 16, 128), Shape(256, 64, 1024)]
AIMS = {256: 1.5, 512: 1.5}  # times torch.nn.GRU's speed, by hidden size


class Case:
    """Forward and backward passes with the same weights and data."""

    def __init__(self, shape: Shape, device: str, dtype: torch.dtype) -> None:
        steps, batch, hidden = shape
        self.place = {"device": device, "dtype": dtype}
        self.stock = torch.nn.GRU(hidden, hidden, **self.place)
        self.x, self.d_output = torch.randn(2, steps, batch, hidden, **self.place)
        self.kinds: dict[str, dict[str, Any]] = {
            "3% resets": {"resets": torch.rand(steps, batch, device=device) < 0.03},
            "lengths": {"lengths": torch.randint(steps // 2, steps + 1, [batch], device=device)},
            "reset before": {"reset_after": False},
        }

    def step(self, model: gru_peers.Model, module: torch.nn.Module) -> Work:
        return gru_peers.training_step(model, module, self.x, self.d_output)

    def ours(self, backend: str, reset_after: bool = True, **masks: Any) -> gru_peers.Peer:
        size = self.stock.hidden_size
        gru = GRU(size, size, **self.place, reset_after=reset_after, backend=backend)
        gru.load_state_dict(self.stock.state_dict())
        return lambda x: gru(x, **masks)[0], gru

    def agreeing(self, peers: dict[str, gru_peers.Peer]) -> dict[str, Work]:
        """Their training steps, once all are seen to compute the same function."""
        with torch.no_grad():
            first, *others = (model(self.x).float() for model, _ in peers.values())
        for name, output in zip(list(peers)[1:], others, strict=True):
            if not (output - first).norm() <= 0.02 * first.norm():
                raise AssertionError(f"{name} differs from {next(iter(peers))}")
        return {name: self.step(*peer) for name, peer in peers.items()}

    def plain(self) -> dict[str, Work]:
        peers = {"torch": (lambda x: self.stock(x)[0], self.stock)}
        return self.agreeing(peers | {name: self.ours(name) for name in ("auto", "triton")})

    def special(self, options: dict[str, Any]) -> dict[str, Work]:
        peers = {"loop": gru_peers.step_loop(self.stock, **options)}
        peers |= {name: self.ours(name, **options) for name in ("auto", "triton")}
        if "resets" in options and self.x.is_cuda and find_spec("torchrl"):
            peers["TorchRL"] = gru_peers.torchrl(self.stock, options["resets"], "triton")
        return self.agreeing(peers)


def gpu_peak_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def judged(ratio: float, met: bool) -> str:
    return f"{ratio:.2f}x {verdict(met)}"


def run(shapes: list[Shape], device: str, dtype: torch.dtype, rounds: int) -> None:
    on_gpu = device == "cuda"
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    peak = gpu_peak_bytes if on_gpu else peak_bytes
    plain_rows, special_rows = [], []
    for shape in shapes:
        case = Case(shape, device, dtype)
        plain = case.plain()
        stock, auto, triton = interleave(plain, rounds, finish=finish).values()
        room, aim = peak(plain["torch"]), AIMS.get(shape.hidden, 1 / 1.05)
        memory = {name: peak(plain[name]) / room for name in ("auto", "triton")}
        plain_rows.append(
            [
                shape,
                *(f"{1e3 * seconds:.2f}" for seconds in (stock, auto, triton)),
                judged(stock / auto, auto <= 1.05 * stock),
                judged(stock / triton, stock / triton >= aim),
                *(judged(share, share <= 1.25) for share in memory.values()),
            ]
        )
        for kind, options in case.kinds.items():
            work = case.special(options) | {"torch": plain["torch"]}
            times = interleave(work, max(1, rounds // 3), finish=finish)
            ours, rival = times["triton"], times.get("TorchRL")
            share = peak(work["triton"]) / room
            special_rows.append(
                [
                    shape,
                    kind,
                    *(f"{1e3 * times[name]:.2f}" for name in ("loop", "auto", "triton")),
                    judged(times["loop"] / ours, times["loop"] >= 10 * ours),
                    "not run" if rival is None else judged(rival / ours, rival > ours),
                    judged(ours / times["torch"], ours <= 1.2 * times["torch"]),
                    judged(share, share <= 1.25),
                ]
            )

    name = (
        torch.cuda.get_device_name() if on_gpu else "No GPU (a rehearsal: the times mean nothing)"
    )
    setting = f"{name}, {dtype}, TF32 on, torch {torch.__version__}, forward and backward"
    print_table(
        f"Plain calls. {setting}",
        [
            "T, B, hidden",
            *(f"{name} ms" for name in ("torch.nn.GRU", "auto", "triton")),
            *(f"{name}: {what}" for what in ("speed", "memory") for name in ("auto", "triton")),
        ],
        plain_rows,
    )
    print_table(
        f"Calls that torch.nn.GRU lacks, with triton's ratios. {setting}",
        [
            "T, B, hidden",
            "call",
            *(f"{name} ms" for name in ("step loop", "auto", "triton")),
            "speed over the loop",
            "over TorchRL",
            "time over plain cuDNN",
            "memory",
        ],
        special_rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--rehearse", action="store_true", help="one tiny shape, on the CPU")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True  # as cuDNN's own products are by default
    dtype = getattr(torch, arguments.dtype)
    if arguments.rehearse:
        run([Shape(3, 2, 8)], "cpu", dtype, 1)
    else:
        run(SHAPES, "cuda", dtype, arguments.rounds)


if __name__ == "__main__":
    main()
