"""What is measured, who takes part, and how far ahead Tapewire should be."""

from typing import NamedTuple

from benchmarks.device.workloads import FUNCTIONS

CONTENDERS = {
    "wire": {
        "tapewire": "Tapewire",
        "tensorflow": "TensorFlow",
        "torch": "PyTorch RPC",
        "jax": "FastAPI + JAX",
    },
    "device": {
        "tapewire": "Tapewire",
        "jax": "`jax.jit`",
        "torch": "PyTorch",
        "unfused": "Unfused",
    },
}


class Goal(NamedTuple):
    figure: str
    label: str
    unit: str
    target: float
    against: str = "best"
    """The best peer, one peer, `contender:figure`, or "one" for the figure itself."""

    @property
    def is_rate(self):
        return self.unit.endswith("/s")


_NAMES = {"chain": "Chain with tanh and exp", "stencil": "2-D stencil", "loop": "10,000-step loop"}
GOALS = {
    "wire": [
        Goal("call", "Small call, read back", "µs", 3),
        Goal("chain", "Chain of dependent calls", "calls/s", 4),
        Goal("upload", "256 MB up", "GB/s", 1),
        Goal("download", "256 MB down", "GB/s", 1),
        Goal("memory", "The server's growth for those", "tensors", 1 / 1.2, "one"),
        Goal("feed", "Feed of 200 KB items", "items/s", 1.5),
        Goal("train", "MLP step, batch sent each time", "steps/s", 1.25),
        Goal("tape", "Remote forward and backward, local loss", "steps/s", 3),
        Goal("distant", "MLP step, 20 ms away", "steps/s", 0.85, "tapewire:train"),
        Goal("loaded", "MLP step, a busy process on each core", "steps/s", 0.5, "tapewire:train"),
    ],
    "device": [
        *(
            Goal(name + suffix, label + remark, "ms", 2 if name == "loop" else 1, "jax")
            for name in FUNCTIONS
            for label in [_NAMES.get(name, name.replace("_", " ").capitalize())]
            for suffix, remark in (("", ""), ("-gradient", ", gradient"))
        ),
        Goal("gpt2-step", "distilgpt2 step, against JAX", "s", 0.9, "jax"),
        Goal("gpt2-step", "distilgpt2 step, against PyTorch", "s", 1, "torch"),
        Goal("gpt2-memory", "Its memory, against PyTorch", "GB", 1, "torch"),
        Goal("gpt2-cold", "Its first result, cold caches", "s", 1, "jax"),
        Goal("gpt2-warm", "The same, warm, against JAX cold", "s", 3, "jax:gpt2-cold"),
    ],
}


def workloads(suite):
    """One run of `gpt2-cold` gives three figures."""
    return [x.figure for x in GOALS[suite] if x.figure not in ("gpt2-step", "gpt2-memory")]


def lead(goal, figures):
    """How many times better Tapewire is; None without both figures. They are by contender."""
    ours = figures["tapewire"].get(goal.figure)
    who, _, figure = goal.against.partition(":")
    rivals = [x for x in figures if x != "tapewire"] if who == "best" else [who]
    theirs = [1] if who == "one" else [figures[x].get(figure or goal.figure) for x in rivals]
    if ours is None or not any(theirs):
        return None
    return min(ours / x if goal.is_rate else x / ours for x in theirs if x)
