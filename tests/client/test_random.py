import re

import numpy as np
import pytest
from scipy import stats

import tapewire as tw
from tapewire_service.reference.threefry import threefry
from tests.support.oracles import assert_same

N, ALPHA = 100_000, 1e-4


@pytest.fixture
def rng(session):
    return tw.random.Generator(0)


def test_the_bits_are_threefrys_published_ones():
    keys = np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64)
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64)
    expected = [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
    assert threefry(np, keys, counters).tolist() == expected


@pytest.mark.parametrize(
    ("draw", "dtype", "distribution"),
    [
        (lambda g: g.random(N), "float64", stats.uniform()),
        (lambda g: g.random((N // 10, 10), np.float32), "float32", stats.uniform()),
        (lambda g: g.uniform(-2, 3, N), "float64", stats.uniform(-2, 5)),
        (lambda g: g.standard_normal(N, np.float32), "float32", stats.norm()),
        (lambda g: g.normal(np.full(N, 5), 2), "float64", stats.norm(5, 2)),
        (
            lambda g: g.integers(3 * 2**62, size=N, dtype=np.uint64),
            "uint64",
            stats.uniform(0, 3.0 * 2**62),
        ),
        (lambda g: g.integers(-(2**63), 2**63, N), "int64", stats.uniform(-(2.0**63), 2.0**64)),
    ],
)
@pytest.mark.sampled(2)
def test_draws_follow_their_distribution_and_are_uncorrelated(rng, draw, dtype, distribution):
    first, second = (draw(rng).numpy().ravel() for _ in range(2))
    assert first.dtype == dtype
    first, second = first.astype(float), second.astype(float)
    assert stats.kstest(first, distribution.cdf).pvalue > ALPHA
    for a, b in ((first, second), (first[1:], first[:-1])):
        assert stats.pearsonr(a, b).pvalue > ALPHA


def test_discrete_draws_have_their_probabilities(rng):
    dice = rng.integers(1, 6, N, np.int8, endpoint=True).numpy()
    assert (dice.dtype, dice.min(), dice.max()) == (np.int8, 1, 6)
    assert stats.chisquare(np.bincount(dice)[1:]).pvalue > ALPHA
    counts = np.bincount(rng.categorical(np.array([0, 1, -np.inf, 2]), size=N).numpy())
    weights = np.exp([0, 1, 2])
    assert counts[2] == 0
    assert stats.chisquare(counts[[0, 1, 3]], N * weights / weights.sum()).pvalue > ALPHA
    orders = tw.scan(lambda c, _: (c, rng.permutation(3)), None, None, 3000)[1].numpy()
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert (len(kinds), (np.sort(kinds) == [0, 1, 2]).all()) == (6, True)
    assert stats.chisquare(counts).pvalue > ALPHA


def test_a_seed_gives_the_same_numbers_on_every_device_traced_or_not(device, server):
    def draws(g):
        return (
            g.random(2000),
            g.integers(9, size=3),
            g.permutation(np.eye(3), axis=1),
            g.normal(size=4),
        )

    traced, g = tw.function(draws), tw.random.Generator(7)
    found = tw.numpy([traced(g), traced(g)])
    with tw.connect(server.url):
        g = tw.random.Generator(7)
        assert_same(found, tw.numpy([draws(g), draws(g)]))
        assert not (tw.random.Generator(8).random(2000).numpy() == found[0][0]).any()


@pytest.mark.parametrize("wrap", [lambda f: f, tw.function, tw.checkpoint])
def test_a_backward_pass_sees_the_same_mask(rng, wrap):
    dropout = wrap(lambda x: np.where(rng.random(x.shape) < 0.5, x, 0))
    masks = []
    for _ in range(2):
        y, pullback = tw.vjp(dropout, np.ones(64))
        masks.append(y.numpy())
        assert_same(pullback(np.ones(64)), (masks[-1],))
    assert (masks[0] != masks[1]).any()


def test_a_named_size(rng):
    noise = tw.function(
        lambda x: rng.normal(size=x.shape), input_signature=[tw.TensorSpec(("n",), "bool")]
    )
    assert [noise([True] * n).shape for n in (1, 5)] == [(1,), (5,)]


@pytest.mark.parametrize(
    "draw",
    [
        lambda g: g.integers(3, 3),
        lambda g: g.integers(tw.asarray(0)),
        lambda g: g.integers(300, dtype=np.uint8),
        lambda g: g.integers(0.5),
        lambda g: g.normal(0, -1),
        lambda g: g.normal(np.zeros(3), 1, 2),
        lambda g: g.random(dtype=int),
        lambda g: g.categorical(np.array([np.nan, 1])),
    ],
)
def test_bad_parameters_are_refused(rng, draw):
    with pytest.raises(tw.InvalidArgument):
        draw(rng).numpy()


def test_a_traced_seed_gives_the_key_that_numpy_derives(device):
    f = tw.function(lambda seed: tw.random.Generator(seed).state)
    for seed in (0, 7, 2**32, 2**64 - 1, np.array([1, 2**32 - 1, 3, 4, 5])):
        (key,) = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        assert f(seed).tolist() == [key, 0]


def test_a_generator_made_in_a_trace_moves_on_through_loops_and_branches(session):
    def draws(seed):
        rng = tw.random.Generator(seed)
        rows = tw.scan(lambda carry, _: (carry, rng.random(2)), 0, np.arange(3))[1]
        total = rng.random(2)
        for _ in range(70):
            total = total + rng.random(2)
        if total.sum() > 0:
            total = total + rng.random(2)
        return rows, total, rng.random(2)

    flat = tw.random.Generator(5).random((76, 2)).numpy()
    for seed in (5, np.array(5)):
        assert_same(tw.function(draws)(seed), (flat[:3], flat[3:75].sum(0), flat[75]))


@pytest.mark.exhaustive
def test_choice_follows_its_probabilities(rng):
    p = np.array([0.1, 0, 0.6, 0.3, 0])
    counts = np.bincount(rng.choice(5, N, p=p).numpy(), minlength=5)
    assert counts[p == 0].sum() == 0 and stats.chisquare(counts[p > 0], N * p[p > 0]).pvalue > ALPHA
    assert stats.chisquare(np.bincount(rng.choice(5, N).numpy())).pvalue > ALPHA

    def pair(carry, _):
        return carry, rng.choice(5, 2, replace=False, p=p)

    first, second = tw.function(lambda: tw.scan(pair, 0, np.arange(5000))[1])().numpy().T
    chances = (np.outer(p / (1 - p), p) * (1 - np.eye(5))).ravel()
    counts = np.bincount(5 * first + second, minlength=25)
    assert counts[chances == 0].sum() == 0
    assert stats.chisquare(counts[chances > 0], 5000 * chances[chances > 0]).pvalue > ALPHA


def test_choice_takes_from_an_array_along_an_axis(rng):
    table = np.arange(12).reshape(2, 6)
    found = rng.choice(table, (2, 3), replace=False, axis=1).numpy()
    assert found.shape == (2, 2, 3) and sorted(found[0].ravel()) == [*range(6)]
    assert (found[1] == found[0] + 6).all()


@pytest.mark.exhaustive
def test_uniform_and_normal_take_a_dtype(rng):
    x, y = tw.numpy((rng.uniform(1, 3, N, dtype="f4"), rng.normal(2, 3, N, dtype="f4")))
    assert (x.dtype, y.dtype) == ("f4", "f4")
    assert stats.kstest(x, stats.uniform(1, 2).cdf).pvalue > ALPHA
    assert stats.kstest(y, stats.norm(2, 3).cdf).pvalue > ALPHA


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda g: g.choice(0), "empty"),
        (lambda g: g.choice(2, 3, replace=False), "more elements"),
        (lambda g: g.choice(2, 2, replace=False, p=np.array([1.0, 0])), "more elements"),
        (lambda g: g.choice(2, p=np.array([0.5, 0.6])), "sum to 1"),
        (lambda g: g.choice(2, p=np.array([-0.5, 1.5])), "negative"),
        (lambda g: g.choice(2, p=np.array([np.nan, 1])), "sum to 1"),
        (lambda g: g.choice(3, p=[0.5, 0.5]), "each of 3"),
        (lambda g: g.uniform(0, np.inf), "must be finite"),
        (lambda g: g.uniform(np.array([0, -3e38]), 3e38, dtype=np.float32), "must be finite"),
        (lambda g: g.normal(dtype=int), "dtype int64"),
        (lambda g: tw.random.Generator(tw.asarray(0.5)), "a seed is an integer"),
        (lambda g: tw.function(lambda: tw.random.Generator().random())(), "no seed"),
    ],
)
def test_a_bad_choice_or_seed_says_what_is_wrong(rng, draw, words):
    with pytest.raises(tw.Error, match=words):
        draw(rng).numpy()


def test_uniform_never_rounds_to_its_upper_bound(rng):
    # Each range holds four floats, so an eighth of the draws are nearest to its end.
    cases = [("float16", 2**10), ("bfloat16", 2**7), ("float32", 2**23)]

    @tw.function
    def draw(high):
        ranges = [rng.uniform(low, low + 4, 200, dtype).astype(float) - low for dtype, low in cases]
        falling = rng.uniform(1028, 1024, 200, "float16")
        return ranges, falling, tw.grad(lambda x: rng.uniform(1024, x, 200, "f2").max())(high)

    ranges, falling, slope = tw.numpy(draw(np.float32(1025)))
    assert [set(x) for x in ranges] == [{0, 1, 2, 3}] * 3
    assert set(falling) == {1025, 1026, 1027, 1028}
    assert 0.4 < slope < 0.6  # all 200 tie, and share the gradient


def test_constant_parameters_are_not_checked_on_each_call(session):
    g = tw.random.Generator(0)
    draw = tw.function(lambda x: g.uniform(-1, x, 3) + g.normal(0, x, 3))
    programs = draw.trace(np.array(2.0)).program(), tw.function(lambda: draw(2)).trace().program()
    assert [len(re.findall(r"require\(|check 0 <=", str(x))) for x in programs] == [2, 0]
