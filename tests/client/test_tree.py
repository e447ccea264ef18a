import collections
import dataclasses

import pytest

import tapewire as tw

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    b: object = None


def test_map_keeps_types_and_order():
    tree = {"z": [1, (2, None)], "a": Pair(Layer(3), collections.OrderedDict(k=4))}
    doubled = tw.tree.map(lambda x: 2 * x, tree)
    assert repr(doubled) == repr(
        {"z": [2, (4, None)], "a": Pair(Layer(6), collections.OrderedDict(k=8))}
    )
    assert tw.tree.leaves(tree) == [1, 2, 3, 4]


def test_other_trees_are_matched_by_key():
    assert tw.tree.map(lambda a, b: a - b, {"x": 5, "y": 7}, {"y": 1, "x": 2}) == {"x": 3, "y": 6}


@pytest.mark.parametrize(
    "other", [{"x": 1}, {"x": 1, "z": [2]}, {"x": 1, "y": [2, 3]}, [1, [2]], None]
)
def test_trees_that_differ_are_refused(other):
    with pytest.raises(tw.InvalidArgument, match=r"rest\[0\]"):
        tw.tree.map(max, {"x": 1, "y": [2]}, other)
