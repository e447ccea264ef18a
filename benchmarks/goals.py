"""What is measured, who takes part, and how far ahead Tapewire should be."""

from typing import NamedTuple

from benchmarks.card import workloads as card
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
    "card": {
        "tapewire": "Tapewire",
        "jax": "`jax.jit`",
        "compiled": "`torch.compile`",
        "graphed": "`torch.compile`, CUDA graphs",
        "torch": "PyTorch",
        "cupy": "CuPy",
    },
}
TAPEWIRE_ALONE = ("gpt2-warm", "nested", "resize", "shapes", "restart", "checked", "captured")


class Goal(NamedTuple):
    figure: str
    label: str
    unit: str
    target: float
    against: str = "best"
    """The best peer, the best of `peer,peer`, `contender:figure`, or "one" for the figure
    itself."""

    @property
    def is_rate(self):
        return self.unit.endswith("/s")

    @property
    def is_against_a_peer(self):
        return self.against != "one" and not self.against.startswith("tapewire:")


_LABELS = {
    "chain": "Chain with tanh and exp",
    "stencil": "2-D stencil",
    "loop": "10,000-step loop",
    "gelu": "GELU",
    "total": "Sum of all",
}
_COMPILERS = "jax,compiled,graphed"


def _with_gradients(names):
    """The name, figure and label of each function, and of its gradient."""
    for name in names:
        label = _LABELS.get(name, name.replace("_", " ").capitalize())
        yield name, name, label
        yield name, f"{name}-gradient", f"{label}, gradient"


GOALS = {
    "wire": [
        Goal("call", "Small call, read back", "µs", 4),
        Goal("chain", "Chain of dependent calls", "calls/s", 4),
        Goal("upload", "256 MB up", "GB/s", 1),
        Goal("download", "256 MB down", "GB/s", 1),
        Goal("memory", "The server's growth for those", "tensors", 1 / 1.2, "one"),
        Goal("feed", "Feed of 200 KB items", "items/s", 2),
        Goal("train", "MLP step, batch sent each time", "steps/s", 1.25),
        Goal("tape", "Remote forward and backward, local loss", "steps/s", 2.25),
        Goal("distant", "MLP step, 20 ms away", "steps/s", 0.85, "tapewire:train"),
        Goal("loaded", "MLP step, a busy process on each core", "steps/s", 0.5, "tapewire:train"),
    ],
    "device": [
        *(
            Goal(figure, label, "ms", 2 if name == "loop" else 1, "jax")
            for name, figure, label in _with_gradients(FUNCTIONS)
        ),
        Goal("per_example", "Per-example gradients of an MLP", "ms", 1, "jax"),
        Goal("hessian", "Hessian of 200 weights", "ms", 1, "jax"),
        Goal("gpt2-step", "distilgpt2 step, against JAX", "s", 0.9, "jax"),
        Goal("gpt2-step", "distilgpt2 step, against PyTorch", "s", 1, "torch"),
        Goal("gpt2-memory", "Its memory, against PyTorch", "GB", 1, "torch"),
        Goal("gpt2-cold", "Its first result, cold caches", "s", 1, "jax"),
        Goal("gpt2-warm", "The same, warm, against JAX cold", "s", 3, "jax:gpt2-cold"),
        Goal("resnet", "ResNet-18 forward and backward, against PyTorch", "ms", 1, "torch"),
        Goal("nested", "Scan in a scan, against it unrolled", "ms", 0.5, "tapewire:unrolled"),
        Goal(
            "resize",
            "Step at a new batch size, against a known one",
            "s",
            0.29,
            "tapewire:resize-again",
        ),
        Goal(
            "shapes", "Call among 1,000 shapes, against among 100", "µs", 0.8, "tapewire:shapes-few"
        ),
        Goal(
            "restart", "First call after a restart, against cold", "s", 5, "tapewire:restart-cold"
        ),
        Goal("checked", "Warm call of a model, against unchecked", "µs", 0.8, "tapewire:unchecked"),
        Goal(
            "captured",
            "Call that captures 160 MB, against its digest",
            "ms",
            0.5,
            "tapewire:digest",
        ),
    ],
    "card": [
        *(
            Goal(figure, label, "ms", 1, _COMPILERS)
            for _, figure, label in _with_gradients(card.FUNCTIONS)
        ),
        Goal("product", "bfloat16 product", "ms", 0.97, _COMPILERS),
        Goal("mlp", "MLP step", "ms", 1.2, _COMPILERS),
        Goal("gpt2", "distilgpt2 step", "ms", 1, _COMPILERS),
        Goal("gpt2-cold", "Its first result, cold caches", "s", 2, _COMPILERS),
        Goal("gpt2_autocast", "distilgpt2 step, 8 x 1024, bfloat16", "ms", 1, _COMPILERS),
        Goal("resnet", "ResNet-18 step, TF32", "ms", 1, _COMPILERS),
        Goal("decode", "128 tokens decoded", "ms", 1, _COMPILERS),
        Goal("conjugate_gradients", "500 steps of conjugate gradients", "ms", 1, _COMPILERS),
        Goal("oscillators", "10,000 steps over a small state", "ms", 1, _COMPILERS),
    ],
}


def workloads(suite):
    """Those of a suite on the CPU. One run of `gpt2-cold` gives three figures."""
    return [x.figure for x in GOALS[suite] if x.figure not in ("gpt2-step", "gpt2-memory")]


def runs(contender, workload):
    """Whether this contender takes part in this workload of the card's."""
    kinds = {
        # A graph would copy the large operands of the other workloads, to save a launch or two.
        "graphed": (*card.TRAINING, "decode", "loop"),
        "jax": ("function", "gradient", "product", "mlp", "gpt2", "decode", "loop"),
        "cupy": ("function", "mlp", "decode", "loop"),
    }
    return contender not in kinds or card.kind(workload) in kinds[contender]


def lead(goal, figures):
    """How many times better Tapewire is; None without both figures. They are by contender."""
    ours = figures["tapewire"].get(goal.figure)
    who, _, figure = goal.against.partition(":")
    rivals = [x for x in figures if x != "tapewire"] if who == "best" else who.split(",")
    theirs = [1] if who == "one" else [figures[x].get(figure or goal.figure) for x in rivals]
    if ours is None or not any(theirs):
        return None
    return min(ours / x if goal.is_rate else x / ours for x in theirs if x)
