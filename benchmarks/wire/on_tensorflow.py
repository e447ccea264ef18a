"""TensorFlow's remote eager mode, with concrete functions on the worker."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import processes
from benchmarks.processes import HOST
from benchmarks.wire import relay
from benchmarks.wire import workloads as w

if not processes.is_isolated():
    raise RuntimeError("TensorFlow listens on every interface, so it needs a network of its own")

import tensorflow as tf
from tensorflow.python.eager import context, executor

FAR, NEAR = "/job:worker/replica:0/task:0/device:CPU:0", "/job:localhost"


def _serve(port):
    tf.distribute.Server({"worker": [f"{HOST}:{port}"]}, job_name="worker").join()


def _concrete(f, *specs):
    return tf.function(f, autograph=False).get_concrete_function(*specs)


def _far(f, *args):
    args = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in args]
    with tf.device(FAR):
        return f(*args)


def _fetch(f, *args):
    result = _far(f, *args)
    assert result.backing_device == FAR
    return result.numpy()


def _loss(z, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, z))


class Contender:
    lacks = ("memory",)

    def __init__(self, stack, workload, round_trip):
        self._is_distant = bool(round_trip)
        if round_trip:  # the worker calls back, so both directions need the relay
            through = relay.in_front_of(stack, None, round_trip)
            os.environ.update(grpc_proxy=f"http://{HOST}:{through}", no_grpc_proxy="")
        port = processes.unused_port()
        processes.start(stack, _serve, port, listens_on=port)
        ports = {"worker": port, "localhost": processes.unused_port()}
        cluster = tf.train.ClusterSpec({job: [f"{HOST}:{x}"] for job, x in ports.items()})
        tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
        tf.config.experimental.set_synchronous_execution(workload not in ("chain", "train", "tape"))
        with tf.device(FAR):
            weights = self._weights = [tf.Variable(x) for x in w.WEIGHTS]
            store = self._store = tf.Variable(w.VECTOR, shape=[None])
            fifo = self._fifo = tf.queue.FIFOQueue(w.CAPACITY, tf.float32, [w.ITEM.shape])

        def keep(x):
            store.assign(x)

        def descend(slopes):
            for weight, slope in zip(weights, slopes, strict=True):
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=w.RATE, delta=slope
                )

        def step(x, labels):
            with tf.GradientTape() as tape:
                loss = _loss(w.logits(weights, x, tf.nn.relu), labels)
            descend(tape.gradient(loss, weights))
            return loss

        def consume(n):
            def add_one(done, total):
                return done + 1, total + tf.cast(tf.reduce_sum(fifo.dequeue()), tf.float64)

            return tf.while_loop(lambda done, _: done < n, add_one, (0, np.float64(0)))[1]

        vector, images = tf.TensorSpec([4]), tf.TensorSpec([w.BATCH, 784])
        self._affine = _concrete(lambda x: x * 2 + 1, vector)
        self._increment = _concrete(lambda x: x + 1, vector)
        self._keep = _concrete(keep, tf.TensorSpec([None]))
        self._consume = _concrete(consume, tf.TensorSpec([], tf.int32))
        self._step = _concrete(step, images, tf.TensorSpec([w.BATCH], tf.int32))
        self._forward = _concrete(lambda x: w.logits(weights, x, tf.nn.relu), images)
        self._descend = _concrete(descend, [tf.TensorSpec(x.shape) for x in w.WEIGHTS])

    def call(self, n):
        for _ in range(n):
            y = _fetch(self._affine, w.VECTOR)
        return y

    def chain(self, n):
        x = tf.constant(w.VECTOR)
        with tf.device(FAR):
            for _ in range(n):
                x = self._increment(x)
        return x.numpy()

    def upload(self, array):
        _far(self._keep, array)
        return _fetch(tf.gather, self._store, w.LARGE - 1)

    def make_large(self, fill):
        self._large = _far(tf.fill, [w.LARGE], float(fill))
        _fetch(tf.gather, self._large, 0)

    def download(self):
        return self._large.numpy()

    def feed(self, n):
        def consume():  # on the shared stream, its wait would hold up the enqueues
            with context.executor_scope(executor.new_executor(False, False)):
                return _fetch(self._consume, tf.constant(n))

        with ThreadPoolExecutor(1) as pool:
            total = pool.submit(consume)
            for _ in range(n):
                _far(self._fifo.enqueue, w.ITEM)
        return total.result()

    def train(self, n):
        for batch in w.batches(n):
            if self._is_distant:  # else the worker asks for it, which takes a round trip
                batch = [_far(tf.identity, x) for x in batch]
            loss = _far(self._step, *batch)
        return loss.numpy()

    def tape(self, n):
        """A gradient runs where it is asked for, so each side has a tape."""
        for x, labels in w.batches(n):
            with tf.GradientTape() as far_tape:
                z = _far(self._forward, x)
            with tf.device(NEAR):
                with tf.GradientTape() as near_tape:
                    near_tape.watch(z)
                    loss = _loss(z, labels)
                slope = near_tape.gradient(loss, z)
            _far(self._descend, _far(far_tape.gradient, z, self._weights, slope))
        _fetch(tf.identity, self._weights[-1])
        return loss.numpy()
