"""The workloads' data, and what each must give, in plain NumPy.

A contender has a method for each workload, which does `n` operations and returns the last result.
"""

import queue
import threading

import numpy as np

VECTOR = np.arange(4, dtype=np.float32)
LARGE = 64_000_000  # float32 elements
ITEM = np.ones((64, 784), np.float32)
CAPACITY, BATCH, RATE = 32, 128, 0.01

_rng = np.random.default_rng(0)
_IMAGES = _rng.standard_normal((16, BATCH, 784), np.float32)
_LABELS = _rng.integers(10, size=(16, BATCH), dtype=np.int32)
WEIGHTS = []
for _rows, _columns in (784, 512), (512, 512), (512, 10):
    WEIGHTS.append(_rng.standard_normal((_rows, _columns), np.float32) * (2 / _rows) ** 0.5)
    WEIGHTS.append(np.zeros(_columns, np.float32))


def batches(n):
    return ((_IMAGES[i % 16], _LABELS[i % 16]) for i in range(n))


def logits(weights, x, relu=lambda h: np.maximum(h, 0)):
    for i in (0, 2):
        x = relu(x @ weights[i] + weights[i + 1])
    return x @ weights[4] + weights[5]


def loss_and_slope(z, labels):
    """The mean cross-entropy, and its gradient with respect to the logits."""
    shares = np.exp(z - z.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    right = np.arange(BATCH), labels
    loss = -np.log(shares[right]).mean()
    shares[right] -= 1
    return loss, shares / BATCH


class Expected:
    def __init__(self):
        self._weights = [w.copy() for w in WEIGHTS]

    def call(self, n):
        return VECTOR * 2 + 1

    def chain(self, n):
        return VECTOR + n

    def feed(self, n):
        return n * ITEM.size

    def train(self, n):
        w = self._weights
        for x, labels in batches(n):
            layers = [x]
            for i in (0, 2):
                layers.append(np.maximum(layers[-1] @ w[i] + w[i + 1], 0))
            loss, slope = loss_and_slope(layers[-1] @ w[4] + w[5], labels)
            for i in (4, 2, 0):
                below = layers.pop()
                changes = below.T @ slope, slope.sum(axis=0)
                slope = slope @ w[i].T * (below > 0)
                w[i] -= RATE * changes[0]
                w[i + 1] -= RATE * changes[1]
        return loss

    tape = train


class Summing:
    """For a peer with no feeds: a bounded queue on its server, and a thread that drains it."""

    def __init__(self, add_up):
        self.items, self._sums = queue.Queue(CAPACITY), []
        threading.Thread(target=self._drain, args=[add_up], daemon=True).start()

    def _drain(self, add_up):
        while True:
            item = self.items.get()
            self._sums.append(float(add_up(item)))
            self.items.task_done()

    def total(self):
        self.items.join()
        sums, self._sums = self._sums, []
        return sum(sums)
