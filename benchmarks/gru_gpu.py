"""The GRU's backends on a GPU beside their peers, with the targets that they should meet.

python benchmarks/gru_gpu.py [--dtype bfloat16]
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from measure import gpu_or_rehearsal, interleave, judged, peak_bytes, print_table, surviving
from peers import gru as gru_peers

from torchnerv.nn import GRU
from torchnerv.ops.rnn.cudnn import support

Work = Callable[[], object]
Timer = Callable[[dict[str, Work]], dict[str, float]]


class Shape(NamedTuple):
    steps: int
    batch: int
    hidden: int  # and input

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = [Shape(128, 128, 256), Shape(50, 50, 512), Shape(1024, 16, 128), Shape(256, 64, 1024)]
BACKENDS = "auto", "triton"
AIMS = {256: 1.5, 512: 1.5}  # times torch.nn.GRU's speed, by hidden size


class Case:
    """Forward and backward passes with the same weights and data."""

    def __init__(self, shape: Shape, device: str, dtype: torch.dtype) -> None:
        steps, batch, hidden = shape
        self.place = {"device": device, "dtype": dtype}
        self.stock = torch.nn.GRU(hidden, hidden, **self.place)
        if dtype == torch.bfloat16 and support.objection(torch.device(device), dtype) is None:
            # torch leaves these weights apart, and would lose time by copying them at every call.
            with torch.no_grad():
                torch._cudnn_rnn_flatten_weight(
                    self.stock._flat_weights, 4, hidden, 3, hidden, 0, 1, False, False
                )
        self.torch: gru_peers.Peer = lambda x: self.stock(x)[0], self.stock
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
        first, *others = (model(self.x).detach().float() for model, _ in peers.values())
        for name, output in zip(list(peers)[1:], others, strict=True):
            if not (output - first).norm() <= 0.02 * first.norm():
                raise AssertionError(f"{name} differs from {next(iter(peers))}")
        return {name: self.step(*peer) for name, peer in peers.items()}

    def plain(self) -> dict[str, Work]:
        peers = {"torch": self.torch}
        return self.agreeing(peers | {name: self.ours(name) for name in BACKENDS})

    def special(self, options: dict[str, Any]) -> dict[str, Work]:
        peers = {"loop": gru_peers.step_loop(self.stock, **options)}
        peers |= {name: self.ours(name, **options) for name in BACKENDS}
        work = self.agreeing(peers)
        if "resets" in options and self.x.is_cuda and find_spec("torchrl"):
            with surviving(failures=[]):  # a rival's failure is not ours
                rival = gru_peers.torchrl(self.stock, options["resets"], "triton")
                step = self.agreeing({"loop": peers["loop"], "TorchRL": rival})["TorchRL"]
                step()
                work["TorchRL"] = step
        return work


def gpu_peak_bytes(work: Work) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def plain_row(case: Case, timer: Timer, peak: Callable[[Work], int]) -> list[str]:
    work = case.plain()
    stock, auto, triton = timer(work).values()
    room, *used = map(peak, work.values())
    return [
        *(f"{1e3 * seconds:.2f}" for seconds in (stock, auto, triton)),
        judged(stock / auto, auto <= 1.05 * stock),
        judged(stock / triton, stock / triton >= AIMS.get(case.stock.hidden_size, 1 / 1.05)),
        *(judged(size / room, size <= 1.25 * room) for size in used),
    ]


def special_row(case: Case, kind: str, timer: Timer, peak: Callable[[Work], int]) -> list[str]:
    work = case.special(case.kinds[kind]) | {"torch": case.step(*case.torch)}
    times, share = timer(work), peak(work["triton"]) / peak(work["torch"])
    ours, rival = times["triton"], times.get("TorchRL")
    return [
        *(f"{1e3 * times[name]:.2f}" for name in ("loop", "auto", "triton")),
        judged(times["loop"] / ours, times["loop"] >= 10 * ours),
        "not run" if rival is None else judged(rival / ours, rival > ours),
        judged(ours / times["torch"], ours <= 1.2 * times["torch"]),
        judged(share, share <= 1.25),
    ]


def run(shapes: list[Shape], device: str, dtype: torch.dtype, rounds: int) -> bool:
    """Print the tables, also if interrupted, and say whether every row could be measured."""
    on_gpu = device == "cuda"
    card = gpu_or_rehearsal(not on_gpu)
    setting = f"{card}, {dtype}, TF32 on, torch {torch.__version__}, both passes"
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    meters = (
        partial(interleave, rounds=rounds, finish=finish),
        gpu_peak_bytes if on_gpu else peak_bytes,
    )
    plain, special, failures = [], [], []
    try:
        for shape in shapes:
            case = Case(shape, device, dtype)
            with surviving(failures):
                plain.append([shape, *plain_row(case, *meters)])
            for kind in case.kinds:
                with surviving(failures):
                    special.append([shape, kind, *special_row(case, kind, *meters)])
    finally:
        times = ["torch.nn.GRU ms", "auto ms", "triton ms"]
        ratios = ["auto: speed", "triton: speed", "auto: memory", "triton: memory"]
        print_table(f"Plain calls. {setting}", ["T, B, hidden", *times, *ratios], plain)
        times[0] = "step loop ms"
        ratios = ["speed over the loop", "over TorchRL", "time over plain cuDNN", "memory"]
        title = f"Calls that torch.nn.GRU lacks, with triton's ratios. {setting}"
        print_table(title, ["T, B, hidden", "call", *times, *ratios], special)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rehearse", action="store_true", help="one tiny shape, on the CPU")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True  # as cuDNN's own products are by default
    dtype = getattr(torch, arguments.dtype)
    shapes, device = ([Shape(3, 2, 8)], "cpu") if arguments.rehearse else (SHAPES, "cuda")
    rounds = 1 if arguments.rehearse else arguments.rounds
    sys.exit(not run(shapes, device, dtype, rounds))


if __name__ == "__main__":
    main()
