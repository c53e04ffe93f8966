import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchnerv.data.lanes import Lanes


@given(
    st.integers(2, 200),
    st.integers(1, 9),
    st.integers(1, 12),
    st.none() | st.integers(0, 5),
    st.integers(1, 4),
)
def test_every_target_comes_once_and_rows_go_on(size, lanes, chunk, seed, world_size):
    ranks = [
        list(Lanes(torch.arange(size), lanes, chunk, seed, rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert len({len(batches) for batches in ranks}) == 1
    seen = []
    for batches in ranks:
        inputs, targets, resets = (
            torch.cat([batch[name] for batch in batches])
            for name in ("inputs", "targets", "resets")
        )
        full = torch.full(inputs.shape[1:], chunk)
        real = torch.cat([torch.arange(chunk)[:, None] < b.get("lengths", full) for b in batches])
        assert torch.equal(targets, inputs + 1)
        assert resets[0].all()
        assert ((inputs[1:] == targets[:-1]) | resets[1:])[real[1:]].all()
        seen += targets[real].tolist()
    assert sorted(seen) == list(range(1, size))


def test_a_seed_moves_the_cuts_every_epoch():
    lanes = Lanes(torch.arange(1000), 4, 10, seed=0)
    assert len({int(list(lanes)[0]["inputs"][0, 0]) for _ in range(3)}) == 3  # noqa: RUF015


@pytest.mark.parametrize("stop", range(6))
def test_goes_on_from_any_batch(stop):
    unbroken, restored = (Lanes(torch.arange(50), 2, 5, seed=1) for _ in range(2))
    for _ in zip(range(stop), unbroken, strict=False):
        pass
    restored.load_state_dict(unbroken.state_dict())
    torch.testing.assert_close(list(restored), list(unbroken))


def test_other_text_restarts_the_epoch():
    old, new = Lanes(torch.arange(50), 2, 5), Lanes(torch.arange(50).flip(0), 2, 5)
    next(iter(old))
    with pytest.warns(UserWarning, match="the epoch restarts"):
        new.load_state_dict(old.state_dict())
    assert next(iter(new))["resets"][0].all()
