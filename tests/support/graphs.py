"""Writing defs by hand, and at random."""

import numpy as np

import tapewire as tw
from tapewire_service.autodiff.reverse import expand
from tapewire_service.compiler.supervisor import Supervisor

LAYER = {
    "format": 1,
    "name": "layer",
    "inputs": [
        {"name": "x", "dtype": "float32", "shape": ["batch", 3]},
        {"name": "w", "dtype": "float32", "shape": [3, 2]},
    ],
    "nodes": [
        {"op": "matmul", "inputs": ["x", "w"], "outputs": ["h"]},
        {"op": "tanh", "inputs": ["h"], "outputs": ["y"]},
    ],
    "outputs": ["y"],
}


def graph_of(f, *args):
    return expand(tw.function(f).trace(*args).definition._graph)


def run_on(device, graph, arrays):
    """The outputs, and the plan that gave them."""
    plan = device.compile(graph, {})
    outputs = device.run(plan, [device.from_host(x) for x in arrays], Supervisor())
    return [device.to_host(x) for x in outputs], plan


_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a - 1.5,
    lambda a, b: a * 1,
    lambda a, b: np.tanh(a) * b,
    lambda a, b: np.sin(a) + a**2,
    lambda a, b: np.exp(-abs(a)),
    lambda a, b: np.log(1 + a * a) / 2,
    lambda a, b: np.where(a > 0.25, a, b),
    lambda a, b: np.maximum(a, b),
    lambda a, b: a.T,
    lambda a, b: a[::-1] + a,
    lambda a, b: a[:, ::-1].T - b[:1],
    lambda a, b: a[1] * b,
    lambda a, b: a[:, 2:3] + b[0] + b[0, 1],
    lambda a, b: a - a.mean(axis=1, keepdims=True),
    lambda a, b: a - np.tanh(b).max(axis=0),
    lambda a, b: a * 0.5 + (a * b).sum() / a.size,
    lambda a, b: a @ b.T / len(a),
    lambda a, b: a.T.reshape(-1)[::-1].reshape(a.shape),
    lambda a, b: np.concatenate([a[1:], b[:1]]),
    lambda a, b: np.concatenate([a, b], axis=1)[:, 1::2],
    lambda a, b: a[np.arange(len(a)) // 2],
    lambda a, b: np.ones_like(a) * 2 + np.zeros_like(b),
    lambda a, b: np.broadcast_to(a[0], a.shape),
]


def random_function(seed, length=14):
    """A function of three square matrices, whose values are shared, viewed and returned freely."""
    rng = np.random.default_rng(seed)
    steps = [
        (_STEPS[rng.integers(len(_STEPS))], *rng.integers(-3 - i, 0, 2) // (1 + i % 3))
        for i in range(length)
    ]
    returned = [-1, *rng.integers(length + 3, size=2)]

    def f(*inputs):
        values = list(inputs)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return [values[i] for i in returned]

    return f
