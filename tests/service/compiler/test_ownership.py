"""A plan overwrites only memory that is its own."""

import numpy as np
import pytest

import tapewire as tw
from tapewire.ir.ops import VIEWS
from tapewire_service.compiler.layout import is_view, lay_out
from tapewire_service.kernels import interpreter
from tapewire_service.kernels.table import KERNELS
from tests.support.graphs import UNCHANGING, graph_of
from tests.support.oracles import assert_same
from tests.support.programs import PYTHON
from tests.support.records import RECORDS

X = np.linspace(1, 2, 64 * 64).reshape(64, 64)


def carried(control, kind, same, x, trips=3):
    def body(state):
        return same(state[0]), state[1] + state[0].sum(), state[2] + 1

    if kind == "while":
        return control.while_loop(lambda s: s[2] < trips, body, (x, 0.0, 0))[:2]
    return control.scan(lambda s, _: (body(s), s[1]), (x, 0.0, 0), None, length=trips)[0][:2]


@pytest.mark.parametrize("kind", ["scan", "while"])
@pytest.mark.parametrize("same", UNCHANGING.values(), ids=UNCHANGING)
def test_a_carry_that_does_not_change_is_not_overwritten(device, same, kind):
    def f(control, x):
        h = np.tanh(x)
        (c, s), (d, t) = (carried(control, kind, same, y) for y in (x, h))
        return c * 2 + s, (d * 2 + t) @ h

    for x in tw.asarray(X), tw.Variable(X):
        assert_same(tw.function(lambda x: f(tw, x))(x), f(PYTHON, X))
        np.testing.assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize("trips", [0, 3, 40])
@pytest.mark.parametrize("body", [lambda c: c * 1.0, lambda c: c + 1], ids=["same", "changed"])
def test_nor_is_a_constant_that_a_carry_starts_from(device, body, trips):
    def f(control, k):
        c, s = carried(control, "while", body, np.arange(8.0) ** 2, trips)
        c = c + 0 if control is PYTHON else tw.asarray(c).copy()
        c[0] += s + k
        return c

    traced = tw.function(lambda k: f(tw, k))
    for _ in range(2):
        assert_same(traced(np.array(1.0)), f(PYTHON, 1.0))


def test_nor_is_a_cotangent_that_a_loop_hands_back(device):
    def loss(a, xs, w):
        return (tw.scan(lambda c, x: (1.0 * c + np.sin(x), None), a, xs)[0] * w).sum()

    @tw.function
    def step(a, xs, w):
        slope, by_rows = tw.grad(loss, (0, 1))(a, xs, w)
        return a - 0.5 * slope, by_rows

    xs, w = np.stack([X, X * 2]), tw.asarray(X)
    assert_same(step(X * 3, xs, w), (X * 3 - 0.5 * X, np.cos(xs) * X))
    np.testing.assert_array_equal(w.numpy(), X)


def test_nor_is_what_a_lone_component_reduces(session):
    x = tw.asarray(X)
    with tw.ParallelDevice(["cpu:0"]) as lone:
        packed = lone.pack([x])
        found = tw.function(lambda x: tw.all_reduce(x) * 2 + 1)(packed)
    assert_same([*lone.unpack(found), *lone.unpack(packed)], [X * 2 + 1, X])


def test_only_what_is_laid_out_as_a_view_shares_an_operands_memory(session, monkeypatch):
    evaluate, seen = interpreter.evaluate, set()

    def checked(node, operands):
        results = evaluate(node, operands)
        if node in graph.nodes and node.op in KERNELS.keys() - {"reshape"}:  # a plan may copy that
            seen.add(node.op)
            shares = any(np.may_share_memory(x, y) for x in operands for y in results)
            assert not shares or is_view(node.outputs[0], layouts), node.op
        return results

    def assigning(x):
        v.assign(tw.stop_gradient(x))
        return v * 2

    monkeypatch.setattr(interpreter, "evaluate", checked)
    v, rng = tw.Variable(X), np.random.default_rng(0)
    cases = [(x.function, x.arguments()) for x in RECORDS if x.traced]
    for f, args in [*cases, (assigning, [X])]:
        layouts = lay_out(graph := graph_of(f, *args))
        captured = [rng.random(x.sizes) for x in graph.types_of(graph.inputs[len(args) :])]
        interpreter.interpret(graph, [*args, *captured])
    assert seen >= {*VIEWS, "reassign"} - {"reshape"}
