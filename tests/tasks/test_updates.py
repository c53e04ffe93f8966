from types import SimpleNamespace

import pytest

from torchnerv.tasks import updates


@pytest.mark.parametrize(
    ("seconds", "logging", "asked"),
    [
        (0.001, 50, [1, 50, 100]),
        (0.001, 10_000, [1, 100]),
        (0.5, 50, [1, 5, 9]),
        (9, 50, [1, 2, 3]),
    ],
)
def test_ranks_ask_each_other_rarely_but_within_seconds(monkeypatch, seconds, logging, asked):
    steps, trainer = [], SimpleNamespace(world_size=2, global_step=0, log_every_n_steps=logging)

    def reduce(tensor, reduce_op):
        steps.append(trainer.global_step)
        return 2 * tensor

    trainer.strategy = SimpleNamespace(reduce=reduce, root_device="cpu")
    clock = SimpleNamespace(monotonic=lambda: trainer.global_step * seconds)
    monkeypatch.setattr(updates, "time", clock)
    poll, heard = updates.Poll(), []
    for trainer.global_step in range(1, asked[-1] + 1):
        heard += [trainer.global_step] * poll.on_any_rank(trainer, trainer.global_step > 1)
    assert (steps, heard) == (asked, asked[1:])
