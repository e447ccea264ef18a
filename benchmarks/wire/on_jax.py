"""A hand-made server: FastAPI around `jax.jit`, with raw bytes for bodies."""

import asyncio

import httpx
import numpy as np

from benchmarks import processes
from benchmarks.processes import HOST
from benchmarks.wire import relay
from benchmarks.wire import workloads as w


def _actions():
    """By route: a function of the body's floats, which may return an array."""
    import jax
    import jax.numpy as jnp

    def loss(weights, x, labels):
        scores = jax.nn.log_softmax(w.logits(weights, x, jax.nn.relu))
        return -scores[jnp.arange(w.BATCH), labels].mean()

    def descend(weights, x, labels):
        value, slopes = jax.value_and_grad(loss)(weights, x, labels)
        return jax.tree.map(lambda weight, slope: weight - w.RATE * slope, weights, slopes), value

    descend, increment = jax.jit(descend, donate_argnums=0), jax.jit(lambda x: x + 1)
    state, feed = {"weights": [*map(jnp.array, w.WEIGHTS)]}, w.Summing(jax.jit(jnp.sum))

    def keep(body):
        state["x"] = jax.device_put(body)
        return state["x"][-1]

    def step(body):
        x, labels = body[: -w.BATCH].reshape(w.BATCH, -1), body[-w.BATCH :].view(np.int32)
        state["weights"], state["x"] = descend(state["weights"], x, labels)

    def enqueue(body):
        item = body.reshape(w.ITEM.shape)
        return (
            asyncio.to_thread(feed.items.put, item) if feed.items.full() else feed.items.put(item)
        )

    return {
        "affine": jax.jit(lambda x: x * 2 + 1),
        "keep": keep,
        "fill": lambda body: state.update(x=jnp.full(w.LARGE, body[0]).block_until_ready()),
        "increment": lambda body: state.update(x=increment(state["x"])),
        "kept": lambda body: state["x"],
        "enqueue": enqueue,
        "total": lambda body: np.float32(feed.total()),
        "step": step,
    }


def _serve(port):
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app, actions = FastAPI(), _actions()

    @app.post("/{action}")
    async def act(action: str, request: Request):
        body = np.empty(int(request.headers["content-length"]) // 4, np.float32)
        room = body.view(np.uint8).data
        async for part in request.stream():
            room[: len(part)], room = part, room[len(part) :]
        result = actions[action](body)
        if asyncio.iscoroutine(result):
            result = await result
        return Response(None if result is None else np.ravel(result).view(np.uint8).data)

    uvicorn.run(app, host=HOST, port=port, log_level="warning")


class Contender:
    lacks = ("memory", "tape")  # it keeps no tape

    def __init__(self, stack, workload, round_trip):
        port = processes.unused_port()
        processes.start(stack, _serve, port, listens_on=port)
        port = relay.in_front_of(stack, port, round_trip) if round_trip else port
        client = httpx.Client(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False)
        self._http = stack.enter_context(client)

    def _post(self, action, content=b"", headers=None):
        reply = self._http.post(action, content=content, headers=headers).raise_for_status()
        return np.frombuffer(reply.content, np.float32)

    def call(self, n):
        for _ in range(n):
            y = self._post("affine", w.VECTOR.tobytes())
        return y

    def chain(self, n):
        self._post("keep", w.VECTOR.tobytes())
        for _ in range(n):
            self._post("increment")
        return self._post("kept")

    def upload(self, array):
        parts = (x.view(np.uint8).data for x in array.reshape(-1, 250_000))
        return self._post("keep", parts, {"content-length": str(array.nbytes)})

    def make_large(self, fill):
        self._post("fill", np.float32(fill).tobytes())

    def download(self):
        array = np.empty(w.LARGE, np.float32)
        room = array.view(np.uint8).data
        with self._http.stream("POST", "kept") as reply:
            for part in reply.raise_for_status().iter_raw():
                room[: len(part)], room = part, room[len(part) :]
        return array

    def feed(self, n):
        for _ in range(n):
            self._post("enqueue", w.ITEM.tobytes())
        return self._post("total")

    def train(self, n):
        for x, labels in w.batches(n):
            self._post("step", x.tobytes() + labels.tobytes())
        return self._post("kept")
