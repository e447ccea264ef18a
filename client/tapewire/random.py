"""Random numbers that are drawn on the server.

Each is Threefry-2x32 of a key and a counter, so every device draws the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapewire.errors import InvalidType, InvalidValue
from tapewire.ir import dims, dtypes
from tapewire.ir.dims import Dim, Shape
from tapewire.ir.dtypes import BOOL, FLOAT64, INT64, UINT64, DType, HostArray
from tapewire.numpy_api.along_axis import require
from tapewire.numpy_api.conversion import asarray
from tapewire.numpy_api.shapes import moveaxis
from tapewire.tracer import primitives
from tapewire.tracer.context import context, refuse_in_trace
from tapewire.tracer.lowering import Lowering
from tapewire.tracer.numbers import Number
from tapewire.tracer.primitives import (
    as_shape,
    axis_of,
    bind,
    broadcast,
    cast,
    holds_tensors,
    iota,
    reshape,
    shape,
    tensor,
)
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.sizes import size_of
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import identity
from tapewire.tracer.views import write
from tapewire.variable import Variable

__all__ = ["Generator"]
_STRIDE = 0x9E3779B97F4A7C15  # between the keys of a parallel device's components
_WORD = dtypes.of(np.uint32)


class Generator:
    """A random generator with the methods of NumPy's, which gives tensors, in a trace or outside.

    Its `state` is a variable, so each call of a traced function draws anew, and a backward pass
    sees what the forward pass drew. The numbers are not NumPy's own. Each component of a parallel
    device draws from a stream of its own.

    One that is made inside a trace lasts for that call, and its seed may be traced. It draws what
    one made outside from the same seed would, and changes no variable, so an export may use it.

    Args:
        seed: An integer that is not negative, or a sequence of them. With None, the operating
            system gives one.

    Examples:
        >>> rng = tw.random.Generator(0)
        >>> noise = tw.function(lambda: rng.random(2))
        >>> print(noise() == noise(), noise.trace_count)
        [False False] 1
    """

    def __init__(self, seed: Any = None) -> None:
        if seed is None:
            refuse_in_trace("make a generator with no seed", "pass a seed, or make it outside")
        first = _seeded(seed) if holds_tensors(seed) else _seeded_on_host(seed)
        self._state: Any = (
            Variable(first, trainable=False) if context.trace is None else asarray(first)
        )

    @property
    def state(self) -> Variable:
        """The variable that holds the key and the counter. Assign an old value to replay draws."""
        state: Variable = self._state
        return state

    def random(self, size: Any = None, dtype: Any = np.float64) -> Tensor:
        """Draw floats uniformly from [0, 1).

        Args:
            size: The shape of the result, or None for one number.
            dtype: The float dtype of the result.
        """
        return self._draw(_random, size, dtype)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = np.float64
    ) -> Tensor:
        """Draw floats uniformly from [`low`, `high`). Gradients flow to both bounds.

        Args:
            low: The lower bound, as a number or an array.
            high: The upper bound, which is never drawn.
            size: The shape of the result. By default it is that of the parameters, broadcast
                together.
            dtype: The float dtype of the result.
        """
        return self._draw(_uniform, low, high, size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Tensor:
        """Draw from the normal distribution with mean 0 and standard deviation 1.

        Args:
            size: The shape of the result, or None for one number.
            dtype: The float dtype of the result.
        """
        return self._draw(_standard_normal, size, dtype)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64
    ) -> Tensor:
        """Draw floats from a normal distribution. Gradients flow to `loc` and `scale`.

        Args:
            loc: The mean, as a number or an array.
            scale: The standard deviation, which cannot be negative.
            size: The shape of the result. By default it is that of the parameters, broadcast
                together.
            dtype: The float dtype of the result.

        Examples:
            >>> x = tw.random.Generator(0).normal(5.0, 0.1, size=1000, dtype=np.float32)
            >>> print(x.shape, x.dtype, f"{x.numpy().mean():.1f}")
            (1000,) float32 5.0
        """
        return self._draw(_normal, loc, scale, size, dtype)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Draw integers uniformly from `low` up to `high`.

        Args:
            low: The lower bound. If `high` is None, it is the upper bound, and the lower is 0.
            high: The upper bound.
            size: The shape of the result. By default it is that of the parameters, broadcast
                together.
            dtype: The integer dtype of the result.
            endpoint: Whether the upper bound can be drawn.

        Examples:
            >>> rolls = tw.random.Generator(0).integers(1, 6, size=100, endpoint=True)
            >>> print(np.unique(rolls.numpy()))
            [1 2 3 4 5 6]
        """
        return self._draw(
            _integers, *((0, low) if high is None else (low, high)), size, dtype, endpoint
        )

    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        """A shuffled copy of an array, or of `np.arange(x)`.

        Args:
            x: An array, or an integer.
            axis: The axis to shuffle along.
        """
        return self._draw(_permutation, x, axis)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Tensor:
        """Draw a sample from an array, or from `np.arange(a)`.

        Args:
            a: An array, or an integer.
            size: The shape of the sample, or None for one element.
            replace: Whether an element can be drawn more than once.
            p: The probability of each element. They must sum to 1, and are equal by default.
            axis: The axis of the array to draw along.
        """
        return self._draw(_choice, a, size, bool(replace), p, axis)

    def categorical(self, logits: Any, axis: int = -1, size: Any = None) -> Tensor:
        """Draw indices along `axis`, with the probabilities `softmax(logits)`.

        Args:
            logits: The scores of the classes. One that is -inf is never drawn.
            axis: The axis of the classes.
            size: The shape of the result. By default it is that of the logits without `axis`.

        Examples:
            >>> logits = np.array([[0.0, -np.inf], [-np.inf, 0.0]])
            >>> print(tw.random.Generator(0).categorical(logits))
            [0 1]
        """
        return self._draw(_categorical, logits, axis, size)

    def _draw(self, lowering: Lowering, *args: Any) -> Tensor:
        result: Tensor = lowering(self._state, *args)
        return result


_lowering = partial(Lowering, name="random", numbers=True, dense=True)


def _seeded_on_host(seed: Any) -> HostArray:
    """The first state for a seed: its key, and a counter of 0."""
    try:
        (key,) = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"a seed is None, or ints that are not negative: {error}") from None
    return np.array([key, 0], np.uint64)


def _hasher(factor: int, multiplier: int) -> Callable[[Any], Any]:
    """One of `SeedSequence`'s hashes of a 32-bit word, whose constant moves on with each use."""

    def hashed(word: Any) -> Any:
        nonlocal factor
        word = word ^ factor
        factor = factor * multiplier % 2**32
        word = word * factor
        return word ^ (word >> 16)

    return hashed


def _seed_words(seed: Any) -> list[Any]:
    """A traced seed as the 32-bit words that `SeedSequence` would split it into."""
    seeds: Any = tensor(seed, UINT64) if type(seed) is Number and seed >= 2**63 else tensor(seed)
    if seeds.dtype.kind not in "iu" or seeds.ndim > 1 or not seeds.size:
        raise InvalidType(f"a seed is an integer, or a vector of them, not {seeds._type}")
    seeds = cast(require(seeds >= 0, seeds.reshape(-1), "a seed cannot be negative"), UINT64)
    if len(seeds) == 1:  # a high word of 0 is the same as none
        return [cast(seeds[0], _WORD), cast(seeds[0] >> 32, _WORD)]
    seeds = require(seeds < 2**32, seeds, "each of several traced seeds must be below 2**32")
    return [*cast(seeds, _WORD)]


@_lowering
def _seeded(seed: Any) -> Any:
    """What `_seeded_on_host` gives, computed in the def by the algorithm of `SeedSequence`."""
    words, hashed = _seed_words(seed), _hasher(0x43B0D7E5, 0x931E8875)
    words += [tensor(0, _WORD)] * (4 - len(words))
    pool = [hashed(word) for word in words[:4]]
    for source in range(len(words)):
        for i in range(4):
            if i != source:
                mixed = pool[i] * 0xCA01F9DD - hashed((pool + words[4:])[source]) * 0x4973F715
                pool[i] = mixed ^ (mixed >> 16)
    hashed = _hasher(0x8B51F9DD, 0x58F38DED)
    low, high = (cast(hashed(word), UINT64) for word in pool[:2])
    return (np.left_shift(high, 32) | low) * np.array([1, 0], np.uint64)


def _bits(state: Any, size: Shape) -> Any:
    """Draw 64 random bits for each element, and advance the counter in `state` past them."""
    primitives.current().shared.generators[identity(state)] = partial(_row_states, state)
    count = dims.product(size)
    counters = cast(iota(count), UINT64) + state[1]
    key = state[0] + cast(bind("component_index"), UINT64) * _STRIDE
    bits = bind("threefry", broadcast(key, (count,)), counters)
    write(state, state + cast(bind("dim", value=count), UINT64) * np.array([0, 1], np.uint64))
    return reshape(bits, size)


def _row_states(state: Any, count: Dim) -> Any:
    """Draw the states of `count` new generators: each has a random key, and a counter of zero."""
    return _bits(state, (count, 1)) * np.array([1, 0], np.uint64)


def _real(given: Any) -> DType:
    dtype = dtypes.of(given)
    if dtypes.kind(dtype) != "f":
        raise InvalidType(f"cannot draw real numbers of dtype {dtype}")
    return dtype


def _unit(state: Any, size: Shape, dtype: DType = FLOAT64) -> Any:
    """Draw uniformly from [0, 1), with as many random bits as the significand of `dtype` has."""
    digits = int(dtypes.finfo(dtype).nmant) + 1
    whole = cast(_bits(state, size) >> (64 - digits), INT64 if digits > 31 else dtypes.of(np.int32))
    return cast(cast(whole, dtypes.accumulator(dtype)) * 2.0**-digits, dtype)


def _shape(size: Any, *parameters: Tensor) -> Shape:
    """The shape of a draw: `size`, or if that is None the parameters' broadcast shape."""
    common = primitives.broadcast_shapes([shape(x) for x in parameters])
    if size is not None and primitives.broadcast_shapes([as_shape(size), common]) != as_shape(size):
        raise InvalidValue(f"parameters of shape {common} do not fit the size {size}")
    return common if size is None else as_shape(size)


def _gaussian(state: Any, size: Shape, dtype: DType) -> Any:
    """Draw standard normal values by the Box-Muller transform."""
    working = dtypes.accumulator(dtype)
    radius = np.sqrt(-2 * np.log(1 - _unit(state, size, working)))
    return tensor(radius * np.cos(2 * math.pi * _unit(state, size, working)), dtype)


@_lowering
def _random(state: Any, size: Any, dtype: Any) -> Any:
    return _unit(state, _shape(size), _real(dtype))


@_lowering
def _uniform(state: Any, low: Any, high: Any, size: Any, dtype: Any) -> Any:
    dtype = _real(dtype)
    working = dtypes.accumulator(dtype)
    low, high = tensor(low, working), tensor(high, working)
    span = high - low
    span = require(np.isfinite(span), span, "the range of a uniform draw must be finite")
    drawn = low + span * _unit(state, _shape(size, low, high), working)
    # A draw that rounds to `high` becomes the float before it, and keeps its gradient.
    first, end = (cast(bind("stop_gradient", x), dtype) for x in (low, high))
    last = np.nextafter(end, first) + cast(drawn - bind("stop_gradient", drawn), dtype)
    rounded = cast(drawn, dtype)
    return np.where(np.where(first < end, rounded >= end, rounded <= end), last, rounded)


@_lowering
def _standard_normal(state: Any, size: Any, dtype: Any) -> Any:
    return _gaussian(state, _shape(size), _real(dtype))


@_lowering
def _normal(state: Any, loc: Any, scale: Any, size: Any, dtype: Any) -> Any:
    dtype = _real(dtype)
    working = dtypes.accumulator(dtype)
    loc, scale = tensor(loc, working), tensor(scale, working)
    scale = require(~(scale < 0), scale, "a normal's scale cannot be negative")
    return cast(loc + scale * _gaussian(state, _shape(size, loc, scale), working), dtype)


def _high_half(a: Any, b: Any) -> Any:
    """The upper 64 bits of the 128-bit product of two uint64 values."""
    mask = 2**32 - 1
    middle = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((a & mask) * (b >> 32) + (middle & mask) >> 32)


@_lowering
def _integers(state: Any, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool) -> Any:
    """Draw integers by scaling the range by a random 128-bit fraction. The bias is below 2**-64."""
    dtype = dtypes.of(dtype)
    if dtype.kind not in "biu" or any(
        primitives.common_dtype(primitives.operand(x)).kind not in "biu" for x in (low, high)
    ):
        raise InvalidType("integers needs integer bounds and an integer dtype")
    wide = UINT64 if dtype == UINT64 else INT64
    limits = np.iinfo(np.uint8 if dtype == BOOL else dtype)
    # `top` becomes the inclusive bound. A Python number is decremented before its cast, as only
    # then may it fit. An array is decremented after the comparison, as it might wrap around.
    is_open = not endpoint and not kind_of(high)
    decrements_first = not endpoint and not is_open
    low = tensor(low, wide)
    top = tensor(high - decrements_first, wide)
    is_valid = (low < top) if is_open else (low <= top)
    top = top - int(is_open)
    is_valid = is_valid & (low >= limits.min) & (top <= (1 if dtype == BOOL else limits.max))
    span = cast(top, UINT64) - cast(low, UINT64) + 1
    span = require(is_valid, span, f"the range of integers is empty, or does not fit {dtype}")
    upper, lower = (_bits(state, _shape(size, low, top)) for _ in range(2))
    rest = upper * span
    # The comparison is the carry out of the middle 64 bits of the product.
    offset = _high_half(upper, span) + (rest + _high_half(lower, span) < rest)
    # A span of 0 has wrapped around, and stands for all 2**64 values.
    return cast(cast(low, UINT64) + np.where(span == 0, upper, offset), dtype)


@_lowering
def _permutation(state: Any, x: Any, axis: Any) -> Any:
    if kind_of(x) or not np.ndim(x):
        return bind("argsort", _bits(state, as_shape(x)), axis=0)
    array = tensor(x)
    axis = axis_of(axis, array.ndim)
    return np.take(
        array, bind("argsort", _bits(state, shape(array)[axis : axis + 1]), axis=0), axis
    )


@_lowering
def _choice(state: Any, a: Any, size: Any, replace: bool, p: Any, axis: Any) -> Any:
    if kind_of(a) or not np.ndim(a):
        return _chosen(state, a, _shape(size), replace, p)
    array = tensor(a)
    axis = axis_of(axis, array.ndim)
    return np.take(array, _chosen(state, array.shape[axis], _shape(size), replace, p), axis)


def _chosen(state: Any, total: Any, size: Shape, replace: bool, p: Any) -> Any:
    """Draw indices below `total` for `choice`."""
    count = dims.product(size)
    if primitives.common_dtype(primitives.operand(total)).kind not in "iu":
        raise InvalidType("choice draws from an array, or from the range up to an integer")
    if replace and p is None:
        return _integers(state, 0, total if count != 0 else 1, size, INT64, False)
    (length,) = as_shape(total)
    chances = primitives.full((length,), 1, FLOAT64) if p is None else _probabilities(p, length)
    if replace:  # a probability of 0 adds no step to the sums, so it is never found
        sums = np.cumsum(chances)
        return np.searchsorted(sums / sums[-1], _unit(state, size), side="right")
    # Each element gets an exponential waiting time at its own rate, and the first to end are taken.
    is_possible = chances > 0
    waits: Any = np.where(
        is_possible, np.log(-np.log1p(-_unit(state, (length,)))) - np.log(chances), np.inf
    )
    fault = "without replacement, choice cannot draw more elements than have a chance"
    order = np.argsort(require(is_possible.sum() >= size_of(count), waits, fault))
    return reshape(np.take(order, iota(count), mode="clip"), size)


def _probabilities(p: Any, length: Dim) -> Any:
    """Check that `p` has a probability for each of `length` elements, and return it in float64."""
    given = tensor(p)
    if given.dtype.kind == "c" or not primitives.shapes_agree(shape(given), (length,)):
        raise InvalidValue(f"p needs a real probability for each of {length}, not {given._type}")
    chances: Any = primitives.conform(cast(given, FLOAT64), 0, length)
    slack = math.sqrt(dtypes.finfo(given.dtype if dtypes.is_inexact(given.dtype) else FLOAT64).eps)
    is_valid = (chances >= 0).all() & (abs(chances.sum() - 1) <= slack)
    return require(is_valid, chances, "the probabilities p must not be negative, and must sum to 1")


@_lowering
def _categorical(state: Any, logits: Any, axis: Any, size: Any) -> Any:
    """Draw indices by the Gumbel-max trick: the argmax of the logits plus Gumbel noise."""
    scores: Any = moveaxis(tensor(logits, FLOAT64), axis, -1)
    best = scores.max(axis=-1)
    best = require(best > -math.inf, best, "each row of logits needs one above -inf, and no NaN")
    noise = -np.log(-np.log(_unit(state, (*_shape(size, best), shape(scores)[-1]))))
    return (scores - np.where(np.isinf(best), 0, best)[..., None] + noise).argmax(axis=-1)
