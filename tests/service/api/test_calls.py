import hashlib
import json

import numpy as np
import pytest

import tapewire as tw
from tests.support.graphs import LAYER
from tests.support.oracles import assert_same
from tests.support.rest import array, ok, refused, tensor

X = np.array([[1, 2, 3], [-1, 0, 1]], np.float32) / 4
W = np.array([[1, 2], [0, -1], [2, 1]], np.float32) / 4


def register(http, f, *specs):
    text = tw.function(f).trace(*specs).definition.to_json()
    return "/v1/functions/" + ok(http.post("/v1/functions", content=text))["id"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_def_registers_under_its_content_however_it_is_sent(http, layer, encoding):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = json.dumps(LAYER, indent=1).replace("\n", "\r\n").encode(encoding)
    info = ok(http.post("/v1/functions", content=body, headers=form))
    assert info["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 2]}]
    assert info["id"] == hashlib.sha256(http.get(layer).content).hexdigest()
    assert ok(http.get(layer)) == LAYER


def test_functions_are_listed_and_deleted(http, layer):
    assert layer[-64:] in [x["id"] for x in ok(http.get("/v1/functions"))["functions"]]
    ok(http.delete(layer))
    refused(http.post(f"{layer}/call"), 404, "register")


@pytest.mark.parametrize("body", ["", "[]", "{", "null", '{"format": 1}', "[" * 100_000], ids=len)
def test_a_malformed_def_is_a_400(http, body):
    refused(http.post("/v1/functions", content=body), 400)


def test_a_call_needs_no_session(http, layer):
    reply = ok(http.post(f"{layer}/call", json={"inputs": {"x": X.tolist(), "w": tensor(W)}}))
    assert_same(array(reply["outputs"]["y"]), np.tanh(X @ W))


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"x": [[1, 2]]}, 400, "should be float32[batch, 3]"),
        ({"x": tensor(X.astype(float))}, 400, "but is float64[2, 3]"),
        ({"z": 1}, 400, "no input 'z'"),
        ({"x": None}, 400, "input 'x'"),
        ({"x": {"handle": "nope"}}, 404, "no tensor 'nope'"),
        ({"x": {"handle": 3}}, 400, "should be"),
        ({"x": {"variable": "nope"}}, 404, "no variable"),
        ({"x": {"feed": "nope"}}, 404, "no feed"),
    ],
)
def test_a_bad_input_is_named_and_the_session_goes_on(http, layer, held, change, status, words):
    good = {"x": X.tolist(), "w": W.tolist()}
    refused(
        http.post(f"{layer}/call", json={"session": held, "inputs": good | change}), status, words
    )
    ok(http.post(f"{layer}/call", json={"session": held, "inputs": good}))


def test_an_index_out_of_range_names_its_node(http):
    f = register(http, lambda x, i: (x + x)[i], np.ones(3), np.zeros(1, int))
    error = refused(
        http.post(f"{f}/call", json={"inputs": {"x": [1, 2, 3], "i": [3]}}), 400, "index 3"
    )
    assert ok(http.get(f))["nodes"][error["node"]]["op"] == "gather"


def test_the_derived_defs_can_be_registered_and_called_by_hand(http, layer):
    values = {"x": tensor(X), "w": tensor(W), "d.y": [[1, 1], [1, 1]]}
    for role in ("forward", "backward"):
        info = ok(http.post("/v1/functions", json=ok(http.get(f"{layer}/gradient"))[role]))
        inputs = {x["name"]: values[x["name"]] for x in info["inputs"]}
        values |= ok(http.post(f"/v1/functions/{info['id']}/call", json={"inputs": inputs}))[
            "outputs"
        ]
    slope = 1 - np.tanh(X @ W) ** 2
    assert_same([array(values["d.x"]), array(values["d.w"])], [slope @ W.T, X.T @ slope])


def test_nested_tapes_give_a_second_derivative(http, held):
    cube, base = register(http, lambda x: x**3, np.ones(2)), f"/v1/sessions/{held}"
    for handle in ("x", "other"):
        ok(http.put(f"{base}/tensors/{handle}", json=tensor([2.0, 3.0])))
    inner, outer = (
        ok(http.post(f"{base}/tapes", json={"watch": ["x", "other"]}))["id"] for _ in "12"
    )
    call = {
        "session": held,
        "inputs": {"x": {"handle": "x"}},
        "tapes": [inner, outer],
        "keep": True,
    }
    y = ok(http.post(f"{cube}/call", json=call))["outputs"]["output"]
    assert (y["handle"][0], y["dtype"], y["shape"]) == ("_", "float64", [2])
    request = {"targets": [y["handle"]], "sources": ["x", "other"], "tapes": [outer], "keep": True}
    slope, nothing = ok(http.post(f"{base}/tapes/{inner}/gradient", json=request))["gradients"]
    refused(http.post(f"{base}/tapes/{inner}/gradient", json=request), 400, "persistent")
    request = {"targets": [slope["handle"]], "sources": ["x"], "output_gradients": [[1, 10]]}
    (curvature,) = ok(http.post(f"{base}/tapes/{outer}/gradient", json=request))["gradients"]
    assert (nothing, curvature["data"]) == (None, [12, 180])


def test_a_repeated_idempotency_key_gets_the_first_reply(http, session, name):
    counter = tw.Variable(0, name=name)
    bump = register(http, lambda v, by: v.assign_add(by) + 0, counter, np.array(1))

    def post(key, by=5):
        body = {"inputs": {"v": {"variable": name}, "by": by}}
        return http.post(f"{bump}/call", json=body, headers={"Idempotency-Key": key})

    assert [ok(post(name + key))["outputs"]["output"]["data"] for key in "aab"] == [[5], [5], [10]]
    refused(post(name + "a", by=6), 409, "different request")
    assert int(counter) == 10


def test_variables_are_shared_with_the_sdk(http, session, name):
    url = f"/v1/variables/{name}"
    ok(http.put(url, json=tensor(W)))
    tw.wait(tw.Variable.open(name).assign_add(1))
    assert_same(array(ok(http.get(url))), W + 1)
    refused(http.put(url, json=[1, 2]), 409, "float32[3, 2]")
    assert name in [x["name"] for x in ok(http.get("/v1/variables"))["variables"]]
    ok(http.delete(url))
    refused(http.get(url), 404)
