from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

from torchnerv.utils.trees import mapped

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class State:
    value: object
    name: str = "kept"


class Own(list):
    pass


def test_every_container_keeps_its_class():
    def tree(n):
        return [Pair(n, None), State(UserDict(a=Own([n, "b"]))), defaultdict(list, c=(n,))]

    found = mapped(lambda n: n + 1, int, given := tree(1))
    assert (found, given) == (tree(2), tree(1))
    assert repr(found) == repr(tree(2))
    assert type(found[1].value["a"]) is Own
