"""Tapewire's SDK against `tapewire serve`."""

import numpy as np

import tapewire as tw
from benchmarks import processes
from benchmarks.processes import HOST
from benchmarks.wire import relay
from benchmarks.wire import workloads as w


def _serve(port):
    from tapewire_service.cli import app

    app(["serve", "--port", str(port), "--devices", "cpu:0"])


class Contender:
    lacks = ()

    def __init__(self, stack, workload, round_trip):
        port = processes.unused_port()
        self.server = processes.start(stack, _serve, port, listens_on=port)
        port = relay.in_front_of(stack, port, round_trip) if round_trip else port
        stack.enter_context(tw.connect(f"http://{HOST}:{port}"))
        weights = self._weights = [tw.Variable(x) for x in w.WEIGHTS]
        feed = self._feed = tw.Feed("items", tw.TensorSpec(w.ITEM.shape, "float32"), w.CAPACITY)

        def descend(slopes):
            for weight, slope in zip(weights, slopes, strict=True):
                weight.assign_sub(w.RATE * slope)

        def step(x, labels):
            with tw.GradientTape() as tape:
                z = w.logits(weights, x)
                z = z - z.max(axis=1, keepdims=True)
                loss = np.mean(np.log(np.exp(z).sum(axis=1)) - z[np.arange(w.BATCH), labels])
            descend(tape.gradient(loss, weights))
            return loss

        self._affine = tw.function(lambda x: x * 2 + 1)
        self._increment = tw.function(lambda x: x + 1)
        self._consume = tw.function(lambda total: total + feed.dequeue().sum())
        self._forward = tw.function(lambda x: w.logits(weights, x))
        self._step, self._descend = tw.function(step), tw.function(descend)

    def call(self, n):
        for _ in range(n):
            y = self._affine(w.VECTOR).numpy()
        return y

    def chain(self, n):
        x = w.VECTOR
        for _ in range(n):
            x = self._increment(x)
        return x.numpy()

    def upload(self, array):
        self._large = tw.asarray(array)
        return self._large[-1].numpy()

    def make_large(self, fill):
        self._large = tw.wait(np.broadcast_to(tw.asarray(fill, np.float32), w.LARGE) + 0)

    def download(self):
        return self._large.numpy()

    def feed(self, n):
        filled, total = self._feed.fill([w.ITEM] * n, close=False), tw.asarray(0.0)
        for _ in range(n):
            total = self._consume(total)
        filled.result()
        return total.numpy()

    def train(self, n):
        for x, labels in w.batches(n):
            loss = self._step(x, labels)
        return loss.numpy()

    def tape(self, n):
        for x, labels in w.batches(n):
            with tw.GradientTape() as tape:
                z = self._forward(x)
            loss, slope = w.loss_and_slope(z.numpy(), labels)
            self._descend(tape.gradient(z, self._weights, slope))
        self._weights[-1].numpy()
        return loss
