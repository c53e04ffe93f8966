import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchnerv.errors import UserError
from torchnerv.models.vocabulary import Vocabulary


@given(st.text(), st.text())
def test_round_trips_and_keeps_its_ids(first, second):
    old = Vocabulary().extended(first)
    new = old.extended(second)
    assert new.decode(new.encode(first + second)) == first + second
    assert new.encode(first).tolist() == old.encode(first).tolist()


@pytest.mark.parametrize("size", [256, 257, 70_000])
def test_the_last_id_fits(size):
    vocabulary = Vocabulary("".join(map(chr, range(0x10000, 0x10000 + size))))
    assert vocabulary.encode(vocabulary.characters[-1]).tolist() == [size - 1]


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match=r"'é' \(U\+00E9\)"):
        Vocabulary("abc").encode("aéb")
