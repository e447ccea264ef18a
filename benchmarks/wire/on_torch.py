"""PyTorch RPC over TCP, as between two machines, with calls pipelined."""

import tempfile
import threading
from collections import deque

import numpy as np
import torch
from torch.distributed import autograd, rpc
from torch.nn.functional import cross_entropy

from benchmarks import processes
from benchmarks.wire import workloads as w

_worker = {}  # its state


def _join(name, rank, meeting, threads):
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=threads, init_method=meeting, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(meeting, threads):
    weights = [torch.tensor(x, requires_grad=True) for x in w.WEIGHTS]
    _worker.update(weights=weights, sgd=torch.optim.SGD(weights, w.RATE), feed=w.Summing(torch.sum))
    _join("worker", 1, meeting, threads)
    threading.Event().wait()


def _affine(x):
    return x * 2 + 1


def _keep(x):
    _worker["x"] = x


def _fill(value):
    _keep(torch.full([w.LARGE], float(value)))


def _increment():
    _keep(_worker["x"] + 1)


def _kept(only_last=False):
    return _worker["x"][-1].clone() if only_last else _worker["x"]


def _enqueue(item):
    _worker["feed"].items.put(item)


def _total():
    return _worker["feed"].total()


def _forward(x):
    return w.logits(_worker["weights"], x, torch.relu)


def _step(x, labels):
    _worker["sgd"].zero_grad()
    loss = cross_entropy(_forward(x), labels.long())
    loss.backward()
    _worker["sgd"].step()
    _keep(loss.detach())


@torch.no_grad()
def _descend(context):
    for weight, slope in autograd.get_gradients(context).items():
        weight.sub_(slope, alpha=w.RATE)


def _begin(f, *args):
    args = tuple(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args)
    return rpc.rpc_async("worker", f, args)


def _ask(f, *args):
    return _begin(f, *args).wait()


def _in_a_row(f, each_args, window=w.CAPACITY):
    flying = deque()
    for args in each_args:
        flying.append(_begin(f, *args))
        if len(flying) > window:
            flying.popleft().wait()
    torch.futures.wait_all([*flying])


class Contender:
    lacks = ("memory", "distant")  # it picks its own ports, so no relay can go between

    def __init__(self, stack, workload, round_trip):
        meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/meeting"
        # One thread keeps pipelined calls in order. Distributed autograd needs more.
        processes.start(stack, _serve, meeting, 16 if workload == "tape" else 1)
        _join("client", 0, meeting, 16)

    def call(self, n):
        for _ in range(n):
            y = _ask(_affine, w.VECTOR).numpy()
        return y

    def chain(self, n):
        _begin(_keep, w.VECTOR)
        _in_a_row(_increment, [()] * n, window=n)
        return _ask(_kept).numpy()

    def upload(self, array):
        _ask(_keep, array)
        return _ask(_kept, True).numpy()

    def make_large(self, fill):
        _ask(_fill, fill)

    def download(self):
        return _ask(_kept).numpy()

    def feed(self, n):
        _in_a_row(_enqueue, [(w.ITEM,)] * n)
        return _ask(_total)

    def train(self, n):
        _in_a_row(_step, w.batches(n))
        return self.download()

    def tape(self, n):
        for x, labels in w.batches(n):
            with autograd.context() as context:
                loss = cross_entropy(_ask(_forward, x), torch.from_numpy(labels).long())
                autograd.backward(context, [loss])
                _ask(_descend, context)
        return loss.item()
