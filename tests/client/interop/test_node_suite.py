"""ONNX's own tests of each op, at their own tolerances, and the count of them in the docs."""

import collections
import re
import warnings
from importlib import metadata

import numpy as np
import pytest

import tapewire as tw
from tapewire.interop.interpreter import Interpreter
from tapewire.interop.ops.table import OPS
from tapewire.interop.roles import Roles
from tapewire.tracer.sources import Argument
from tapewire_service.reference.interpreter import interpret
from tests.support.servers import ROOT

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(600)]
SUPPORTED = {*OPS, "Constant", "Identity"}
PAGE = ROOT / "docs/onnx.md"
RANDOM = r"test_training_dropout(_default)?(_mask)?|test_bernoulli.*_expanded"
DISPUTED = {
    "reference": r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?",
    "onnxruntime": r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
"""The cases that another implementation fails too, by that implementation."""


def ops_in(graph):
    for node in graph.node:
        yield f"{node.domain}.{node.op_type}".removeprefix(".")
        for attribute in node.attribute:
            yield from ops_in(attribute.g)


class Case:
    def __init__(self, case):
        from onnx import TensorProto, numpy_helper

        from tapewire.interop.reading import read

        def as_array(x):
            return numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)

        self.name, self.proto, self.tolerance = case.name, case.model, (case.rtol, case.atol)
        ((inputs, outputs),) = case.data_sets
        self.inputs, self.outputs = tw.tree.map(as_array, ([*inputs], [*outputs]))
        self.ops = {*ops_in(case.model.graph)}
        try:
            self.network = read(case.model)
            self.roles = Roles(self.network)
            self.refusal = None
        except tw.InvalidArgument as error:
            self.refusal = str(error)

    @property
    def verdict(self):
        if not self.ops <= SUPPORTED:
            named = all(f"the op {x}" in self.refusal for x in self.ops - SUPPORTED)
            return "op" if named else self.refusal
        if self.refusal:
            return (
                "type"
                if re.fullmatch("[^:]*: (the type [A-Z0-9]+;? ?)+", self.refusal)
                else self.refusal
            )
        if re.fullmatch(RANDOM, self.name):
            return "random"
        return next((x for x in DISPUTED if re.fullmatch(DISPUTED[x], self.name)), "run")

    def on_the_host(self):
        return Interpreter(self.network, self.roles, {}, None).run(self.inputs)

    def as_function(self):
        """The model as a function of all its inputs but those that decide shapes, and those."""
        model = tw.from_onnx(self.proto)
        given = dict(zip(model.input_names, self.inputs, strict=True))
        free = {name: x for name, x in given.items() if name not in self.roles.known}

        def function(free):
            result = model(**(given | free))
            return [result] if len(self.outputs) == 1 else [*result]

        return function, free

    def traced(self):
        """The results of its def in the plain interpreter, to which all compiled code is held."""
        function, free = self.as_function()
        program = tw.function(function).trace(free)._specialization.program
        leaves = tw.tree.leaves(free)
        inputs = [leaves[x.position] if type(x) is Argument else x.array for x in program.sources]
        outputs = interpret(program.definition._graph, inputs)
        return tw.tree.unflatten(program.structure, [outputs[x.position] for x in program.results])

    def check(self, found, expected=None):
        (rtol, atol), expected = self.tolerance, expected or self.outputs
        assert tw.tree.flatten(found)[1] == tw.tree.flatten(expected)[1]
        for a, b in zip(tw.tree.leaves(found), tw.tree.leaves(expected), strict=True):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            if b.dtype.kind in "biu":
                np.testing.assert_array_equal(a, b)
            elif b.dtype.name == "bfloat16":  # ONNX's own runner allows it two units of rounding
                np.testing.assert_allclose(np.float32(a), np.float32(b), max(rtol, 2**-6), atol)
            else:
                np.testing.assert_allclose(a, b, rtol, atol)


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    state = np.random.get_state()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = load_model_tests(kind="node")
    np.random.set_state(state)
    return [*map(Case, found)]


@pytest.mark.parametrize("way", [Case.on_the_host, Case.traced])
def test_every_case_of_a_supported_op_passes(session, cases, way):
    failures = []
    for case in (x for x in cases if x.verdict == "run"):
        try:
            case.check(way(case))
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.400}")
    assert not failures, "\n".join(failures)


def test_a_disputed_case_is_failed_in_the_same_way_by_another_implementation(session, cases):
    from onnx.reference import ReferenceEvaluator
    from onnxruntime import InferenceSession

    for case in (x for x in cases if x.verdict in DISPUTED):
        other = ReferenceEvaluator if case.verdict == "reference" else InferenceSession
        inputs = dict(zip(case.network.inputs, case.inputs, strict=True))
        theirs = other(case.proto.SerializeToString()).run(None, inputs)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            case.check(theirs)
        case.check(case.on_the_host(), theirs)
        case.check(case.traced(), theirs)


def test_a_case_of_each_op_passes_when_it_is_compiled(session, cases):
    chosen = {min(x.ops): x for x in cases[::-1] if x.verdict == "run" and len(x.ops) == 1}
    functions, inputs = zip(*(x.as_function() for x in chosen.values()), strict=True)
    together = tw.function(lambda inputs: [f(x) for f, x in zip(functions, inputs, strict=True)])
    for case, found in zip(chosen.values(), tw.numpy(together(inputs)), strict=True):
        case.check(found)


def test_the_docs_count_the_cases_and_list_the_ops(cases):
    counts = collections.Counter(x.verdict for x in cases)
    results = (ROOT / "docs/test-results.md").read_text().partition("## ONNX")[2]
    rows = re.findall(r"^\| ([\d,]+) \|", results, re.M)
    stated = dict(zip(["run", "op", "type", "random", *DISPUTED], rows, strict=True))
    assert {key: f"{count:,}" for key, count in counts.items()} == stated
    listed = PAGE.read_text().partition("## Ops")[2].partition("\n## ")[0]
    assert re.findall(r"`([A-Z]\w+)`", listed.split("\n\n")[2]) == sorted(SUPPORTED)
    assert f"These {len(SUPPORTED)} ops" in listed
    assert f"onnx {metadata.version('onnx')} has {len(cases):,} " in results
