import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from torchnerv.data import SequenceBuffer
from torchnerv.errors import UserError
from torchnerv.tasks.row_files import write_csv
from torchnerv.tasks.row_outputs import RowOutputs

small = st.integers(1, 6)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(any),
    small,
    small,
    st.none() | small,
)
@pytest.mark.filterwarnings("ignore")
def test_lanes_are_undone(sizes, lanes, steps, longest):
    numbers = torch.arange(1, sum(sizes) + 1)
    options = {"batch_size": lanes, "chunk_size": steps, "max_block_rows": longest}
    buffer = SequenceBuffer([{"inputs": x} for x in numbers.split(sizes)], shuffle=False, **options)
    assert torch.equal(torch.cat([*RowOutputs(nn.Identity(), buffer)]), numbers)


class Sum(nn.Module):
    def forward(self, x):
        return x.sum(0)


def test_padded_sequences():
    sequences = torch.randn(10, 2).split([3, 1, 2, 4])
    batches = [
        {"inputs": pad_sequence(some), "lengths": torch.tensor([*map(len, some)])}
        for some in (sequences[:2], sequences[2:])
    ]
    assert torch.equal(torch.cat([*RowOutputs(nn.Identity(), batches)]), torch.cat(sequences))
    sums = torch.stack([x.sum(0) for x in sequences])
    torch.testing.assert_close(torch.cat([*RowOutputs(Sum(), batches)]), sums)


def test_lanes_without_resets_go_on_with_the_state():
    model, x = nn.GRU(2, 3), torch.randn(7, 4, 2)
    found = torch.cat([*RowOutputs(model, [{"inputs": chunk} for chunk in x.split(3)])])
    torch.testing.assert_close(found, model(x)[0].transpose(0, 1).flatten(0, 1))


def test_outputs_that_are_no_rows_are_refused(tmp_path):
    with pytest.raises(UserError, match="not an output for each row"):
        [*RowOutputs(Sum(), [{"inputs": torch.zeros(4, 3)}])]
    with pytest.raises(UserError, match="do not fit one file"):
        write_csv(tmp_path / "a.csv", [torch.zeros(1, 2), torch.zeros(1, 3)], "values")
    assert not [*tmp_path.iterdir()]
