"""Comparing with NumPy's values, and with finite differences."""

import inspect

import numpy as np

import tapewire as tw


def assert_same(found, expected, ulps=16, exact=False):
    """Equal trees, dtypes and shapes. Floats may differ by rounding at the scale of the largest."""
    found = tw.numpy(found)
    assert tw.tree.map(lambda _: 0, found) == tw.tree.map(lambda _: 0, expected)
    for a, b in zip(tw.tree.leaves(found), tw.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if exact or b.dtype.kind != "f":
            np.testing.assert_array_equal(a, b)
        else:
            scale = np.abs(b[np.isfinite(b)]).max(initial=0).astype(float)
            np.testing.assert_allclose(
                a.astype(float), b, 0, ulps * float(np.finfo(b.dtype).eps) * scale
            )


def _floats(result):
    return [y for y in tw.tree.leaves(result) if np.result_type(y).kind == "f"]


def check_gradients(f, args, order=2, transform=tw.function, oracle=None, seed=0):
    """Hold directional derivatives of a random projection of `f` to differences of plain NumPy."""
    rng, oracle = np.random.default_rng(seed), oracle or f
    wrt = tuple(i for i, x in enumerate(args) if x.dtype == np.float64)
    weights = [rng.normal(size=np.shape(y)) for y in _floats(oracle(*[x.copy() for x in args]))]
    direction = {i: rng.normal(size=args[i].shape) for i in wrt}

    def projected(function):
        # The sine gives even a linear function a second derivative.
        return lambda *xs: sum(
            np.sum(np.sin(y * 0.25) * w)
            for y, w in zip(_floats(function(*xs)), weights, strict=True)
        )

    def along(function):
        def derivative(*xs):
            found = tw.grad(function, wrt)(*xs)
            return sum(np.sum(g * direction[i]) for i, g in zip(wrt, found, strict=True))

        return derivative

    def at(t):
        moved = [
            np.array(x + t * direction[i]) if i in wrt else x.copy() for i, x in enumerate(args)
        ]
        return projected(oracle)(*moved)

    h = 2e-4
    a, b, c, d, e = (at(k * h) for k in range(-2, 3))
    differences = [
        (a - 8 * b + 8 * d - e) / (12 * h),
        (16 * (b + d) - a - e - 30 * c) / (12 * h * h),
    ]
    function = projected(f)
    for expected, tolerance in zip(differences[:order], (1e-8, 1e-5), strict=False):
        function = along(function)
        found = float(transform(function)(*[tw.asarray(x) for x in args]))
        assert abs(found - expected) <= tolerance * max(1, abs(expected)), (found, expected)


def line_of(function, text):
    """`file:line` of the first line of a function that holds `text`."""
    lines, start = inspect.getsourcelines(function)
    offset = next(i for i, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(inspect.unwrap(function))}:{start + offset}"
