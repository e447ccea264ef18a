"""`tw.vmap` against NumPy loops over the rows."""

import collections
import functools

import numpy as np
import pytest

import tapewire as tw
from tests.support.oracles import assert_same, check_gradients, line_of

pytestmark = pytest.mark.usefixtures("session")
Pair = collections.namedtuple("Pair", "left right")


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def looped(f):
    """`f` of each row, stacked, in plain NumPy."""

    def each(*stacks):
        rows = [f(*(x.copy() for x in row)) for row in zip(*stacks, strict=True)]
        return tw.tree.map(lambda *ys: np.stack(ys), *rows)

    return each


def test_axes_may_be_negative_none_or_trees():
    def f(p, x, scale, *, shift):
        y = np.tanh(p["w"] @ x.left + p["b"]) * scale
        return {"y": y + shift, "rest": (np.outer(y, x.right), p["w"].sum(), 1.5, p["name"])}

    w, b, left, right, shift = drawn(2, 3), drawn(2, 4), drawn(3, 4), drawn(4, 5), drawn(4)
    in_axes = {"w": None, "b": -1, "name": 0}, (1, 0), None
    mapped = tw.vmap(f, in_axes, {"y": 1, "rest": (-2, None, 0, 0)})
    y = np.tanh(w @ left + b) * 2
    for call in (mapped, tw.function(lambda *args, **kwargs: mapped(*args, **kwargs))):
        found = call({"w": w, "b": b, "name": "a"}, Pair(left, right), 2, shift=shift)
        assert found["rest"][3] == "a"
        expected = [y + shift, y[:, :, None] * right, w.sum(), np.full(4, 1.5)]
        assert_same([found["y"], *found["rest"][:3]], expected)


def test_an_unmapped_python_number_stays_weak():
    f, x = tw.vmap(lambda x, s: x * s + 1, (0, None)), drawn(3).astype("float32")
    assert_same([f(x, 2.0), f(x, 3.0)], [x * 2 + 1, x * 3 + 1])


def test_nested_maps_close_over_each_other_s_rows():
    @tw.function
    def distances(a, b):
        scale = a.std()
        return tw.vmap(lambda p: tw.vmap(lambda q: np.linalg.norm(p - q) / scale)(b))(a)

    a, b = drawn(3, 2), drawn(4, 2, seed=1)
    assert_same(distances(a, b), np.linalg.norm(a[:, None] - b, axis=2) / a.std())


def test_a_row_changes_only_its_copy_of_an_argument():
    def f(x, shared):
        x[0] = 5
        shared += x
        out = np.zeros(2)
        out[1] = shared.sum()
        return out

    x, shared = tw.asarray(np.zeros((3, 2))), tw.asarray(np.ones(2))
    assert_same(tw.vmap(f, (0, None))(x, shared), np.tile([0.0, 7], (3, 1)))
    assert_same([x, shared], [np.zeros((3, 2)), np.ones(2)])


def wandering(x, n):
    total = x[0] * 0
    for i in range(n):
        if x[i] > 0:
            total = total + np.sqrt(x[i])
        elif x[i] < -1:
            break
        else:
            total = np.sin(total * x[i])
    while total > 0.3:
        total = total * 0.6 + 0.01 * np.tanh(x[1])
    return total, x[x > 0].sum() + x[:n].sum(), x.argmax()


WANDERED = drawn(6, 4, seed=3), np.array([4, 0, 2, 4, 3, 1])


@pytest.mark.exhaustive
def test_each_row_goes_its_own_way(device):
    assert_same(tw.vmap(wandering)(*WANDERED), looped(wandering)(*WANDERED))


@pytest.mark.exhaustive
def test_one_trace_serves_any_number_of_rows_even_none():
    specs = [tw.TensorSpec(("rows", 4), "float64"), tw.TensorSpec((None,), "int64")]
    named = tw.function(tw.vmap(wandering), input_signature=specs)
    expected = looped(wandering)(*WANDERED)
    for rows in (6, 1, 0):
        given = [x[:rows] for x in WANDERED]
        for f in (named, tw.vmap(wandering)):
            assert_same(f(*given), tuple(y[:rows] for y in expected))
    assert named.trace_count == 1
    with pytest.raises(tw.InvalidArgument):
        named(WANDERED[0], WANDERED[1][:2])


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_gradients_pass_through_rows_that_go_their_own_ways(order):
    check_gradients(tw.vmap(wandering), WANDERED, order, oracle=looped(wandering))


def test_gradients_of_each_row_have_that_row_s_own_trips():
    def f(x, n):
        return wandering(x, n)[0]

    x, n = WANDERED
    steps = 1e-6 * np.eye(4)
    expected = np.stack([looped(f)(x + h, n) - looped(f)(x - h, n) for h in steps], 1) / 2e-6
    np.testing.assert_allclose(tw.vmap(tw.grad(f))(x, n).numpy(), expected, atol=1e-8)


def root(a):
    y = a
    while abs(y * y - a) > 1e-13 * a:
        y = (y + a / y) / 2
    return y


def test_maps_and_gradients_nest_around_a_while_loop():
    a = np.array([[1.5, 400, 3], [0.01, 2, 9]])
    slope = tw.vmap(tw.vmap(tw.grad(root)))
    assert_same(slope(a), 0.5 * a**-0.5, ulps=1e4)
    assert_same(tw.grad(lambda a: slope(a).sum())(a), -0.25 * a**-1.5, ulps=1e6)


def test_a_branch_that_a_row_does_not_take_cannot_fail_it():
    def f(i, a):
        assert i != 77, "not that one"
        if i < 3:
            if i < 0:
                raise ValueError("negative")
            return np.linalg.cholesky(a)[0, 0] + a.reshape(-1)[i] + 2 ** (2 - i)
        return a[0, 0]

    i, a = np.array([9, 1, 50, 2]), np.array([-1, 4, 0, 9.0])[:, None, None] * np.eye(2)
    mapped = tw.vmap(f)
    assert_same(mapped(i, a), looped(f)(i, a))
    assert_same(mapped(i + 10, a), a[:, 0, 0])
    for wrong, error, message in [(-1, ValueError, "negative"), (77, AssertionError, "that one")]:
        with pytest.raises(error, match=message):
            mapped(np.array([9, wrong, 50, 2]), a).numpy()
    with pytest.raises(np.linalg.LinAlgError) as caught:
        mapped(i * 0, a).numpy()
    assert line_of(f, "cholesky") in str(caught.value)


def test_a_finished_row_neither_fails_nor_runs_for_ever():
    def f(x, i):
        total = 0.0
        while i < len(x):
            total, i = total + x[i], i + 1
        if total > 0:
            while total < 100:  # this would never end for the other rows
                total = total * 2
        return total

    x, i = np.array([[1.0, 2, 3], [-1, -2, -3], [4, 5, 6]]), np.array([0, 1, 3])
    assert_same(tw.vmap(f)(x, i), looped(f)(x, i))


def test_the_limit_of_a_while_loop_holds_for_each_row():
    f = tw.vmap(lambda n: tw.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_iterations=3))
    assert_same(f(np.array([3, 0, 2])), np.array([3, 0, 2]))
    with pytest.raises(tw.ResourceExhausted):
        f(np.array([3, 4, 2])).numpy()


@pytest.mark.parametrize(
    "inner",
    [
        lambda x, w: (np.sqrt(x) * np.log(x * w * w)).sum(),
        lambda x, w: np.sqrt(np.sqrt(x)[None] @ np.outer(w, w) @ np.log(x + 1)).sum(),
        lambda x, w: np.correlate(np.sqrt(x), w).sum() + np.linalg.slogdet(np.diag(x * w))[1],
    ],
)
@pytest.mark.sampled(3)
def test_a_branch_that_a_row_does_not_take_cannot_poison_a_gradient(inner):
    def f(x, w):
        return inner(x, w) if x.min() > 0 else (w * w).sum()

    x, w = np.array([[-1.0, -2], [2, 3], [-0.5, 1], [1.5, 0.5]]), np.array([0.7, 1.2])
    each = tw.vmap(f, (0, None))
    check_gradients(each, [x, w], oracle=lambda x, w: looped(functools.partial(f, w=w))(x))


def test_windows_start_where_each_row_says():
    def f(x, i):
        x[i : i + 2, 1] *= 2
        return x, x[i + 1, i - 3], x[1:, i]

    x, i = drawn(3, 4, 3), np.array([2, 0, 1])
    assert_same(tw.vmap(f)(x, i), looped(f)(x, i))
    window = tw.vmap(lambda x, i: tw.dynamic_slice(x, (i,), (2,)), (None, 0))
    assert_same(window(np.arange(4), np.array([-4, 2])), np.array([[0, 1], [2, 3]]))
    for start in (-5, -1, 3):
        with pytest.raises(IndexError, match="out of bounds"):
            window(np.arange(4), np.array([0, start])).numpy()


def test_scans_and_checkpoints_carry_complex_values():
    def step(z, x):
        return z * np.exp(1j * x), abs(z + x)

    def f(xs, z):
        return tw.scan(tw.checkpoint(step), z, xs, reverse=True)

    def plain(xs, z):
        zs = z * np.exp(1j * np.cumsum(xs[:, ::-1], 1))
        return zs[:, -1], abs(np.c_[np.full(len(xs), z), zs[:, :-1]][:, ::-1] + xs)

    args = drawn(2, 3), np.array(1 + 2j)
    assert_same(tw.vmap(f, (0, None))(*args), plain(*args))
    check_gradients(tw.vmap(f, (0, None)), args, order=1, oracle=plain)


def test_a_custom_gradient_gets_each_row_s_own_cotangent():
    @tw.custom_gradient
    def clipped(x):
        return x, lambda g: np.clip(g, -1, 1)

    def f(w, x):
        return clipped(w) * x + clipped(x) * w

    x = np.array([0.5, 3, 4])
    found = tw.grad(lambda w, x: tw.vmap(f, (None, 0))(w, x).sum(), (0, 1))(2.0, x)
    assert_same(found, (np.minimum(x, 1).sum() + x.sum(), np.full(3, 3.0)))
    assert_same(tw.vmap(tw.grad(f), (None, 0))(2.0, x), np.minimum(x, 1) + x)


def test_a_custom_gradient_counts_only_for_the_rows_that_reach_it():
    @tw.custom_gradient
    def decayed(w):
        return w, lambda g: g + w

    def f(w, n):
        total = 0 * w
        if n > 0:
            for _ in range(n):
                total = total + tw.checkpoint(decayed)(w)
        return total

    found = tw.grad(lambda w: tw.vmap(f, (None, 0))(w, np.array([2, 0, 3, 1])).sum())(0.5)
    assert float(found) == 6 * 1.5


def test_rows_share_a_variable_and_its_gradient_is_their_sum():
    w, x = tw.Variable([1.0, 2.0]), drawn(3, 2)
    with tw.GradientTape() as tape:
        y = tw.vmap(lambda x: (x @ w) ** 2)(x)
    each = 2 * (x @ [1, 2])[:, None] * x
    assert_same(tape.gradient(y, w), each.sum(0))
    assert_same(tw.vmap(tw.grad(lambda _, x: (x @ w) ** 2), (None, 0))(w, x), each)


def test_each_row_draws_its_own_numbers_and_its_gradient_sees_them():
    rng = tw.random.Generator(0)
    start = rng.state.numpy()
    noisy = tw.vmap(tw.vmap(tw.value_and_grad(lambda x: x * rng.random() + 0 * rng.random())))
    (first, slopes), (second, _) = tw.numpy([noisy(np.ones((40, 50))) for _ in range(2)])
    assert len(np.unique([first, second])) == 4000
    assert abs(first.mean() - 0.5) < 0.03
    assert abs(np.corrcoef(first[:-1].ravel(), first[1:].ravel())[0, 1]) < 0.1
    assert_same(slopes, first)
    rng.state.assign(start)
    assert_same(noisy(np.ones((40, 50)))[0], first)


@pytest.mark.exhaustive
def test_rows_draw_as_often_as_they_need_from_a_traced_seed():
    @tw.function
    def tries(seed, chances):
        rng = tw.random.Generator(seed)

        def until(p):
            count = 1
            while rng.random() > p:
                count += 1
            return count

        return tw.vmap(until)(chances), tw.vmap(until)(chances)

    first, second = tw.numpy(tries(np.array(1), np.full(1000, 0.25)))
    assert abs(first.mean() - 4) < 0.4
    assert (first != second).mean() > 0.7


def test_rows_print_in_order(session, capsys):
    def f(x):
        tw.print("row")
        if x > 1:
            print("large", x)
        return x

    tw.vmap(f)(np.array([2, 1, 3]))
    session.sync()
    assert capsys.readouterr().out.split("\n") == ["row", "large 2", "row", "row", "large 3", ""]


def test_a_write_to_anything_outside_is_refused():
    v, t, log, counts = tw.Variable(0.0), tw.asarray(np.zeros(2)), [], {"calls": 0}
    host = np.zeros(2)

    def counting(x):
        counts["calls"] += 1

    def storing(x):
        t[0] = x

    def storing_on_host(x):
        host[0] += 1

    cases = [
        (v.assign_add, "changes a variable"),
        (storing, "changes an array from outside"),
        (storing_on_host, "changes"),
        (lambda x: log.append(x), "changes `log`"),
        (counting, "changes `counts"),
        (lambda x: x + np.random.default_rng().random(), "tw.vmap"),
    ]
    for f, message in cases:
        with pytest.raises(tw.TraceError, match=message):
            tw.vmap(f)(np.ones(3))
    assert (float(v), log, counts, t.numpy().any()) == (0, [], {"calls": 0}, False)


def test_a_write_to_an_object_that_is_an_argument_is_refused():
    class Layer:
        scale = 1.0

        def __call__(self, x):
            self.scale *= 2
            return x * self.scale

    layer = Layer()
    for call in (tw.vmap(layer), functools.partial(tw.vmap(Layer.__call__, (None, 0)), layer)):
        with pytest.raises(tw.TraceError, match=r"`(Layer|__call__\S*)\.scale"):
            call(np.ones(3))
    assert layer.scale == 1


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), "args.0 has 2, args.1 has 3"),
        ({}, (np.ones(2), 1.0), "axis 0 for args.1, which has 0 axes"),
        ({}, (np.ones(2), [1.0, 2.0]), r"a list is a tree .* np\.array"),
        ({}, (np.ones(2), object()), "args.1 is of the class object"),
        ({"in_axes": None}, (np.ones(2), 1.0), "names none"),
        ({"in_axes": (0,)}, (np.ones(2), 1.0), r"parts \[0\] for args"),
        ({"in_axes": (0, {"a": 0})}, (np.ones(2), np.ones(2)), "has no parts"),
        ({"in_axes": (0, 0.5)}, (np.ones(2), np.ones(2)), "ints and None"),
        ({"in_axes": (0, -2)}, (np.ones(2), np.ones(2)), "axis -2"),
        ({"out_axes": 1}, (np.ones(2), np.ones(2)), "axis 1 for result"),
        ({"out_axes": None}, (np.ones(2), np.ones(2)), "may differ by row"),
    ],
)
def test_axes_that_do_not_fit_are_refused(options, args, message):
    with pytest.raises(tw.InvalidArgument, match=message):
        tw.vmap(lambda a, b: a + b, **options)(*args)


def test_a_result_whose_length_differs_by_row_is_refused():
    with pytest.raises(tw.TraceError):
        tw.vmap(lambda x: x[x > 0])(drawn(2, 3))


def test_a_nan_in_a_row_is_found_at_its_line():
    def f(x):
        y = np.sqrt(x) if x > -2 else x
        return y + 1

    with tw.check_numerics():
        assert_same(tw.vmap(f)(np.array([4.0, -3])), np.array([3.0, -2]))
        with pytest.raises(tw.NumericsError) as caught:
            tw.vmap(f)(np.array([4.0, -1])).numpy()
    assert line_of(f, "sqrt") in str(caught.value)


def test_collectives_combine_each_row_across_the_devices(pair):
    def f(x):
        return tw.all_reduce(x * x, "max") + tw.all_gather(x).sum()

    parts = drawn(2, 3, 2)
    expected = (parts**2).max(0) + parts.sum((0, 2))[:, None]
    x = pair.pack(parts)
    value, slope = tw.jvp(tw.vmap(f), (x,), (x,))
    assert_same(pair.unpack(value), (expected, expected))
    assert_same(pair.unpack(slope)[1], expected + (parts**2).max(0))


def network(p, x):
    h = tw.nn.max_pool(np.tanh(tw.nn.conv(x[None], p["w"], padding=1, groups=2)), 2)
    h = tw.nn.avg_pool(tw.nn.conv_transpose(h, p["w"], stride=2, groups=2), 2)[0]
    return np.sin(tw.nn.attention(h, h * 0.5, h, mask=p["mask"], causal=True)).sum()


@pytest.mark.parametrize("rows", [3, pytest.param("rows", marks=pytest.mark.exhaustive)])
def test_per_example_gradients_of_layers_are_those_of_each_example(rows):
    p, x = {"w": drawn(4, 1, 3), "mask": drawn(2, 2)}, drawn(3, 2, 6, seed=1)
    each = tw.function(lambda x: tw.value_and_grad(network)(p, x))
    mapped = tw.vmap(lambda x: tw.value_and_grad(network)(p, x))
    found = tw.function(mapped, input_signature=[tw.TensorSpec((rows, 2, 6), "float64")])(x)
    assert_same(found, looped(lambda x: tw.numpy(each(x)))(x), ulps=256)
