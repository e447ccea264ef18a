"""Ops with many attributes, at random settings that ONNX's own tests leave out, on the host."""

import numpy as np
import pytest

import tapewire as tw
from tapewire.interop.interpreter import Interpreter
from tapewire.interop.roles import Roles

pytestmark = pytest.mark.ecosystem
AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def numbers(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def window(rng):
    """Images, and the attributes of a window over them."""
    rank, auto_pad = rng.integers(1, 3), str(rng.choice(AUTO_PADS))
    kernel = rng.integers(2, 4, rank)
    attributes = {"kernel_shape": kernel, "strides": rng.integers(1, 3, rank), "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2))
        attributes["dilations"] = rng.integers(1, 3, rank)
    return numbers(rng, 2, 4, *rng.integers(5, 9, rank)), attributes


def conv(rng):
    (x, attributes), group = window(rng), rng.integers(1, 3)
    w = numbers(rng, 2, 4 // group, *attributes["kernel_shape"])
    return "Conv", [x, w, numbers(rng, 2)], attributes | {"group": group}


def conv_transpose(rng):
    (x, attributes), group = window(rng), rng.integers(1, 3)
    strides = attributes["strides"]
    if rng.random() < 0.3:
        attributes["output_shape"] = x.shape[2:] * strides - rng.integers(2, size=len(strides))
    elif rng.random() < 0.5:
        attributes["output_padding"] = rng.integers(strides)
    w = numbers(rng, 4, 3, *attributes["kernel_shape"])
    return "ConvTranspose", [x, w, numbers(rng, 3 * group)], attributes | {"group": group}


def pool(rng):
    (x, attributes), kind = window(rng), rng.choice(["MaxPool", "AveragePool", "LpPool"])
    attributes["ceil_mode"] = rng.integers(2) if attributes["auto_pad"] == "NOTSET" else 0
    if kind == "AveragePool":
        attributes["count_include_pad"] = rng.integers(2)
    return kind, [x], attributes


def resize(rng):
    x = numbers(rng, 1, 2, *rng.integers(2, 9, 2))
    modes = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice(modes),
        "nearest_mode": rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    }
    if rng.random() < 0.5:
        return "Resize", [x, None, None, np.array([1, 2, *rng.integers(1, 12, 2)])], attributes
    scales = np.float32([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 2.6], 2)])
    return "Resize", [x, None, scales], attributes


def sample(rng):
    attributes = {
        "mode": rng.choice(["nearest", "bilinear", "bicubic"]),
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.integers(2),
    }
    return "GridSample", [numbers(rng, 2, 3, 4, 5), numbers(rng, 2, 3, 2, 2)], attributes


def slice_(rng):
    bounds = rng.choice([*range(-7, 8), 2**62, -(2**62)], (2, 2))
    axes, steps = rng.permutation([0, -1]), rng.choice([-2, -1, 1, 3], 2)
    return "Slice", [numbers(rng, 4, 2, 5), *bounds, axes, steps], {}


def divide(rng):
    dtype = rng.choice(["int32", "int64"])
    a, b = rng.integers(-9, 10, 20, dtype), rng.choice([-4, -3, -1, 2, 5], 20).astype(dtype)
    return ("Div", [a, b], {}) if rng.random() < 0.5 else ("Mod", [a, b], {"fmod": rng.integers(2)})


def power(rng):
    base = rng.choice([-1, 1, -2, 0.5, -0.5], 20).astype("float32")
    return "Pow", [base, rng.choice([-3, 0, 2, 5, 2**24 + 1, 2**24 + 2, -(2**40) - 1], 20)], {}


def model_of(kind, arrays, attributes):
    """A model of one node, and its inputs by name."""
    from onnx import helper

    attributes = {name: np.asarray(x).tolist() for name, x in attributes.items()}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(arrays)]
    inputs = {name: x for name, x in zip(names, arrays, strict=True) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(str(kind), names, ["y"], **attributes)
    graph = helper.make_graph([node], "g", declared, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def result_of(proto, inputs):
    from tapewire.interop.reading import read

    network = read(proto)
    return Interpreter(network, Roles(network), {}, None).run([*inputs.values()])[0]


@pytest.mark.parametrize(
    "draw", [conv, conv_transpose, pool, resize, sample, slice_, divide, power]
)
def test_it_gives_what_onnxruntime_does(draw):
    import onnxruntime

    rng, failures = np.random.default_rng(0), []
    for _ in range(150):
        kind, arrays, attributes = draw(rng)
        proto, inputs = model_of(kind, arrays, attributes)
        (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
        found = result_of(proto, inputs)
        if found.shape != expected.shape or not np.allclose(found, expected, 1e-5, 1e-5):
            shown = [x if x.size < 5 else x.shape for x in inputs.values()]
            failures.append(f"{kind} {shown} {attributes}: {found.shape}, {expected.shape}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("kind", "settings"), [("Squeeze", [[]]), ("Slice", [[-1], [2**63 - 1], [1], [-1]])]
)
def test_a_node_on_which_onnx_and_onnxruntime_disagree_is_refused(kind, settings):
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    arrays = [np.ones((1, 3), "float32"), *(np.array(x, "int64") for x in settings)]
    proto, inputs = model_of(kind, arrays, {})
    runtimes = onnxruntime.InferenceSession(proto.SerializeToString()), ReferenceEvaluator(proto)
    assert len({x.run(None, inputs)[0].shape for x in runtimes}) == 2
    with pytest.raises(tw.InvalidArgument, match=r"by ONNX's rules, but .* in onnxruntime"):
        result_of(proto, inputs)
