"""GPT-2 and Adam in plain NumPy. `finetune_gpt2.py` trains them through Tapewire.

`p` maps the names in the published safetensors file to arrays.
"""

import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL = "distilbert/distilgpt2"


def find(model, file):
    """A model is a folder, or a name on the Hugging Face Hub."""
    return Path(model, file) if Path(model).is_dir() else Path(hf_hub_download(model, file))


def load(model=MODEL):
    """The weights, and the number of attention heads."""
    stored = load_file(find(model, "model.safetensors"))
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # masks, and a second `wte`
    p = {k.removeprefix("transformer."): x for k, x in stored.items() if not k.endswith(unused)}
    return p, json.loads(find(model, "config.json").read_bytes())["n_head"]


def depth(p):
    return sum(name.endswith("ln_1.bias") for name in p)


def normalize(p, name, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    scale = 1 / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)
    return centred * scale * p[f"{name}.weight"] + p[f"{name}.bias"]


def dense(p, name, x):
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    grown = np.exp(x - x.max(axis=-1, keepdims=True))
    return grown / grown.sum(axis=-1, keepdims=True)


def attend(mixed, heads, positions, drop, cache):
    """A cache is two arrays of (position, batch, head, feature), and is filled in place."""
    batch, length, _ = mixed.shape
    q, k, v = (x.reshape(batch, length, heads, -1) for x in np.split(mixed, 3, axis=-1))
    if cache is not None:
        cache[0][positions], cache[1][positions] = k.swapaxes(0, 1), v.swapaxes(0, 1)
        k, v = (x.swapaxes(0, 1) for x in cache)
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * q.shape[-1] ** -0.5
    is_seen = np.arange(k.shape[1]) <= positions[:, None]
    found = drop(softmax(np.where(is_seen, scores, -np.inf))) @ v.transpose(0, 2, 1, 3)
    return found.transpose(0, 2, 1, 3).reshape(batch, length, -1)


def features(p, heads, tokens, positions, drop=lambda x: x, caches=None):
    x = drop(p["wte.weight"][tokens] + p["wpe.weight"][positions])
    for i in range(depth(p)):
        mixed = dense(p, f"h.{i}.attn.c_attn", normalize(p, f"h.{i}.ln_1", x))
        found = attend(mixed, heads, positions, drop, caches and caches[i])
        x = x + drop(dense(p, f"h.{i}.attn.c_proj", found))
        wide = gelu(dense(p, f"h.{i}.mlp.c_fc", normalize(p, f"h.{i}.ln_2", x)))
        x = x + drop(dense(p, f"h.{i}.mlp.c_proj", wide))
    return normalize(p, "ln_f", x)


def loss(p, heads, tokens, drop=lambda x: x):
    """The mean cross-entropy of each token but the first, given those before it."""
    given, wanted = tokens[:, :-1], tokens[:, 1:].reshape(-1)
    x = features(p, heads, given, np.arange(given.shape[1]), drop).reshape(wanted.size, -1)
    logits = x @ p["wte.weight"].T
    top = logits.max(axis=-1, keepdims=True)
    log_total = np.log(np.exp(logits - top).sum(axis=-1)) + top[:, 0]
    return np.mean(log_total - logits[np.arange(wanted.size), wanted])


def adam(weight, mean, square, slope, count, rate):
    """The next weight and running averages. `count` is this step's number, from 1."""
    mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope * slope
    spread = np.sqrt(square / (1 - 0.999**count)) + 1e-8
    return weight - rate / (1 - 0.9**count) * mean / spread, mean, square
