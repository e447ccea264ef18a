"""Valid input with a little wrong with it, which gets further than noise does."""

import copy
import functools
import json
import random

import numpy as np

import tapewire as tw
from tapewire.ir import dtypes, ops
from tests.support.graphs import random_function
from tests.support.programs import random_program
from tests.support.records import RECORDS

_NUMBERS = [0, 1, -1, 2, 3, 31, 33, 255, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
_ODD = [
    None,
    True,
    "",
    "x",
    "NaN",
    "\0",
    "n",
    0.5,
    1e308,
    float("nan"),
    [],
    {},
    [[]],
    ["add", "n", 1],
]
_WORDS = [[*ops.OPS], [*dtypes.BY_NAME]]


def _places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from _places(data[key])


def mutate(data, rng, gently=False):
    """JSON-like data with a few changes. `gently` changes only numbers, ops and dtypes."""
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = [*_places(data)]
        if gently:
            places = [
                (x, k) for x, k in places if type(x[k]) in (int, bool) or k in ("op", "dtype")
            ]
        if not places:
            break
        holder, key = rng.choice(places)
        old, chance = holder[key], 0 if gently else rng.random()
        words = next((x for x in _WORDS if old in x), None)
        if chance < 0.6 and type(old) in (int, bool):
            near = [old + 1, old - 1, -old, 2 * old, rng.choice(_NUMBERS)]
            new = not old if type(old) is bool else rng.choice(near)
        elif chance < 0.6 and words:
            new = rng.choice(words)
        elif chance < 0.75:
            other, at = rng.choice([(x, k) for x, k in places if type(x[k]) is type(old)])
            new = copy.deepcopy(other[at])
        elif chance < 0.85:
            del holder[key]
            continue
        else:
            new = rng.choice([*_ODD, *_NUMBERS, copy.deepcopy([old, old])])
        if chance < 0.2 and type(old) is type(new) and rng.random() < 0.5:  # consistently
            for x, k in places:
                if type(x[k]) is type(old) and x[k] == old and k != "format":
                    x[k] = copy.deepcopy(new)
        holder[key] = copy.deepcopy(new)
    return data


def corrupt(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 8, len(data)])] = rng.choice(
            [b"", b"\xff", b"\0", b"9", b"-", rng.randbytes(1), rng.randbytes(4)]
        )
    return bytes(data)


@functools.cache
def sound_def(seed):
    """Of a NumPy function, a chain that fuses, or control flow; some with their gradients."""
    rng = random.Random(seed)
    if seed % 3 == 0:
        record = rng.choice([x for x in RECORDS if x.traced and not x.plain])
        f, arguments = record.function, record.arguments()
    elif seed % 3 == 1:
        side = rng.choice([3, 6, 33, 69])
        f, arguments = random_function(seed, 4), [np.ones((side, side), rng.choice("fd"))] * 3
    else:
        f, arguments = (
            functools.partial(random_program(seed), tw),
            [np.ones(3), np.ones(3), np.array(1)],
        )
    if seed % 3 and seed % 2:
        f = tw.grad(lambda *xs, f=f: f(*xs)[0].sum())
    return json.loads(tw.function(f).trace(*arguments).definition.to_json())
