import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tapewire as tw
from tests.support.card import nccl
from tests.support.oracles import assert_same, check_gradients, line_of
from tests.support.servers import until

DTYPES = ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16, "float32", "complex128"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (5, 3)])
@pytest.mark.sampled(2)
def test_collectives_give_numpys_answer(pair, dtype, shape):
    parts = np.random.default_rng(0).integers(0, 120, (2, *shape)).astype(dtype)
    if parts.size > 2 and parts.dtype.kind in "fV":
        parts[0, 0, 0], parts[1, 1, 1], parts[1, 2, 2] = np.nan, np.nan, -0.0
    ops = ["sum", "mean"] + ["max", "min"] * (dtype != "complex128")

    def f(x):
        return [*(tw.all_reduce(x, op) for op in ops), tw.all_gather(x)]

    with np.errstate(invalid="ignore"):
        expected = [*(getattr(np, op)(parts, axis=0) for op in ops), parts.reshape(-1, *shape[1:])]
    for how in (f, tw.function(f)):
        assert_same(pair.unpack(how(pair.pack(parts))), (expected, expected), exact=True)


def test_cards_use_nccl(servers_by_kind):
    with (
        tw.connect(servers_by_kind("two stand-ins").url),
        tw.ParallelDevice(["gpu:1", "gpu:0"]) as pair,
    ):
        nccl._done.clear()
        assert_same(pair.unpack(tw.all_reduce(pair.pack([1.0, 2.0]))), (3.0, 3.0))
        assert nccl._done == ["sum"]


def program(x, w, reduce, gather, each):
    h = each(lambda x: np.tanh(x @ w), x)
    peak, low = (reduce(each(lambda h: h.sum(0), h), op) for op in ("max", "min"))
    mean = reduce(each(lambda h, peak: (h * h).sum(0) * peak, h, peak), "mean")
    return each(
        lambda h, m, all_, low: (h * m).sum(1) + np.sin(all_ * low).sum(), h, mean, gather(h), low
    )


def in_numpy(a, b, w):
    def reduce(parts, op):
        return [getattr(np, op)(parts, axis=0)] * 2

    return tuple(
        program([a, b], w, reduce, lambda x: [np.concatenate(x)] * 2, lambda f, *x: [*map(f, *x)])
    )


@pytest.mark.parametrize("rows", [3, 2])
@pytest.mark.parametrize("how", [lambda f: f, tw.function])
@pytest.mark.sampled(4)
def test_gradients_flow_through_packing_and_collectives(pair, rows, how):
    inner = how(lambda x, w: program(x, w, tw.all_reduce, tw.all_gather, lambda f, *x: f(*x)))

    def f(a, b, w):
        with pair:
            return pair.unpack(inner(pair.pack([a, b.to(pair.components[0])]), w))

    rng = np.random.default_rng(0)
    args = [rng.normal(size=x) for x in [(3, 2), (rows, 2), (2, 2)]]
    check_gradients(f, args, transform=lambda f: f, oracle=in_numpy)


@pytest.mark.parametrize("how", [lambda f: f, tw.function])
def test_a_mirrored_source_gets_its_own_gradient_and_an_ordinary_one_the_sum(pair, how):
    @how
    def slopes(x, w, scale):
        with tw.GradientTape() as tape:
            tape.watch(scale)
            y = x * w * scale
        return tape.gradient(y, [w, scale])

    x, one, ordinary = pair.pack([2.0, 5.0]), tw.asarray(1.0), tw.Variable(1.0)
    mirrored = tw.Variable(one.to(pair))
    assert_same(pair.unpack(slopes(x, mirrored, one)), ([2.0, 7.0], [5.0, 7.0]))
    assert_same(pair.unpack(slopes(x, mirrored, one.to(pair))), ([2.0, 2.0], [5.0, 5.0]))
    assert_same(pair.unpack(slopes(x, ordinary, one)), ([7.0, 7.0], [7.0, 7.0]))
    assert_same(slopes(tw.asarray(2.0), ordinary, one), [2.0, 2.0])


def test_components_that_tie_share_the_gradient_of_an_extreme(pair):
    slope = tw.function(tw.grad(lambda x: tw.all_reduce(x, "max").sum()))
    assert_same(
        pair.unpack(slope(pair.pack([[1.0, 5.0], [1.0, 0.0]]))),
        (np.array([1.0, 2]), np.array([1.0, 0])),
    )


def test_collectives_in_loops_and_their_gradients(pair):
    def f(x):
        return tw.while_loop(
            lambda y: tw.all_reduce(y, "max") < 1e12, lambda y: y + tw.all_reduce(x * 0 + y), x
        )

    found, expected = tw.function(tw.value_and_grad(f))(pair.pack([1.0, 2.0])), np.array([1.0, 2.0])
    slope = 1.0
    while expected.max() < 1e12:
        expected, slope = expected + expected.sum(), 3 * slope
    assert_same(pair.unpack(found), tuple((x, slope) for x in expected))


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("when", ["before", "after", "while the other loops"])
def test_one_failure_fails_all_and_changes_no_variable(pair, failing, when):
    with pair:
        v = tw.Variable(np.zeros(20_000))

    @tw.function
    def step(i):
        v.assign_add(1 if when == "before" else tw.all_reduce(i))
        picked = v[i]
        if when == "while the other loops":
            picked = tw.while_loop(lambda x: x >= 0, abs, picked)
        return tw.all_reduce(picked) if when == "before" else picked

    indices = pair.pack(np.roll([10**6, 0], failing))
    with pytest.raises(IndexError, match=pair.components[failing]) as caught:
        pair.unpack(step(indices))[1 - failing].numpy()
    assert line_of(step, "v[i]") in str(caught.value)
    assert_same(pair.unpack(tw.all_reduce(v.sum() + 1)), (2.0, 2.0))
    until(lambda: pair.session.stats()["live_bytes"] < 2.1 * v.nbytes)


@pytest.mark.parametrize("other", [lambda x: x, lambda x: tw.all_reduce(-x)])
def test_components_that_part_ways_get_an_error_and_no_hang(pair, other):
    f = tw.function(lambda x: tw.cond(x > 0, tw.all_reduce, other, x))
    with pytest.raises(ValueError, match="same collective"):
        tw.wait(f(pair.pack([1.0, -1.0])))
    assert_same(pair.unpack(f(pair.pack([1.0, 2.0]))), (3.0, 3.0))


def test_cancelling_stops_every_component(pair):
    forever = tw.function(
        lambda x: tw.while_loop(lambda x: x >= 0, lambda x: tw.all_reduce(x, "max"), x)
    )
    with pytest.raises(tw.DeadlineExceeded):
        tw.wait(stuck := forever(pair.pack([1, 2])), timeout=0.5)
    pair.session.cancel()
    with pytest.raises(tw.Cancelled):
        tw.wait(stuck)
    assert_same(pair.unpack(tw.all_reduce(pair.pack([1, 2]))), (3, 3))


def test_sessions_that_order_the_devices_differently_do_not_deadlock(pair_server, pair):
    step = tw.function(lambda x: tw.all_reduce(x, "max") + tw.all_gather(x * 0 + 1).sum())

    def work(x):
        for _ in range(60):
            x = step(x)
        return x

    sessions, starts = [], []
    for i in range(4):
        sessions.append(tw.connect(pair_server.url))
        device = tw.ParallelDevice(pair.components[:: (-1) ** i])
        starts.append(device.pack([i, 0]))
    with ThreadPoolExecutor(4) as pool:
        ends = [int(pair.unpack(x)[0]) for x in pool.map(work, starts)]
    assert ends == [120, 121, 122, 123]
    for session in sessions:
        session.close()


@pytest.mark.parametrize("how", [lambda f: f, tw.function])
def test_the_gradient_of_an_ordinary_source_is_one_tensor_to_an_outer_tape(pair, how):
    @how
    def curvature(w, x):
        with tw.GradientTape() as outer:
            outer.watch(w)
            with tw.GradientTape() as inner:
                inner.watch(w)
                y = (w**3 * x).sum()
            slope = inner.gradient(y, w)
        return outer.gradient(slope, w)

    found = curvature(tw.asarray(2.0), pair.pack([[1.0, 2.0], [3.0, 4.0, 5.0]]))
    assert_same(pair.unpack(found), (6.0 * 2 * 15,) * 2)


def test_a_trace_that_learns_late_that_it_is_parallel_is_made_again(pair):
    x, w = pair.pack([1.0, 2.0]), tw.asarray(5.0)
    f = tw.function(lambda w: tw.all_gather(w).sum() + x)
    assert_same(pair.unpack(f(w)), (11.0, 12.0))
    with pair:
        assert_same(pair.unpack(f(w)), (11.0, 12.0))
    assert f.trace_count == 1


def test_unless_it_has_had_an_effect_which_would_be_repeated(pair):
    x, w, numbers = pair.pack([1.0, 2.0]), tw.asarray(5.0), itertools.count()
    with pytest.raises(tw.TraceError, match="inside `with`"):
        tw.function(lambda: tw.all_gather(w).sum() + x + next(numbers))()
    assert next(numbers) == 1


@pytest.mark.parametrize("is_mirrored", [True, False])
def test_a_step_that_captures_its_variable_and_its_batch_runs_outside_the_device(pair, is_mirrored):
    with pair if is_mirrored else contextlib.nullcontext():
        w, unused = tw.Variable(3.0), tw.Variable(1.0)
    x = pair.pack([[1.0, 2.0], [3.0, 4.0]])

    @tw.function
    def step():
        _, own = tw.grad(lambda p: (p[1] ** 2 * x).sum())([unused, w])
        w.assign_sub(0.01 * tw.all_reduce(own, "mean"))
        return own

    assert_same(pair.unpack(step()), (18.0, 42.0))
    np.testing.assert_allclose(pair.unpack(step()), (2 * 2.7 * 3, 2 * 2.7 * 7))
