"""What the examples share: the plain loop that `scan` replaces, and a timed training run."""

import argparse
import time

import torch

import torchnerv


def plain_loop(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def arguments(description, steps, **data):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", **data)
    parser.add_argument("--steps", type=int, default=steps)
    return parser.parse_args()


def train(model, loss_of, steps, lr):
    """Train with `loss_of(torchnerv.scan)`, and then time it beside `loss_of(plain_loop)`."""
    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(torchnerv.scan)).backward()
        optimizer.step()
        schedule.step()
        if step % max(1, steps // 10) == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    def seconds(loop):
        start = time.perf_counter()
        loss_of(loop).backward()
        return time.perf_counter() - start

    fused, plain = (
        torch.tensor([[*map(seconds, (torchnerv.scan, plain_loop))] for _ in range(5)])
        .median(0)
        .values
    )
    print(f"A batch takes {fused * 1e3:.1f} ms with scan, and {plain * 1e3:.0f} ms without it:")
    print(f"{plain / fused:.1f} times as fast")
