"""The benchmarks' leads and tables, from made-up figures."""

import re

import pytest

from benchmarks import goals, report, runner
from benchmarks.card import workloads


def figures_of(suite, **given):
    return {name: given.get(name, {}) for name in goals.CONTENDERS[suite]}


def test_each_workload_of_the_card_has_a_goal():
    assert {x.figure for x in goals.GOALS["card"]} == {*workloads.NAMES, "gpt2-cold"}


def test_the_lead_on_a_card_is_against_the_best_compiler_and_no_other_peer():
    times = {"tapewire": 2, "jax": 4, "compiled": 3, "graphed": 2.2, "torch": 1, "cupy": 1}
    figures = {name: {"mlp": x, "mlp-memory": x / 4} for name, x in times.items()}
    lines = report.card_tables(figures, []).splitlines()
    assert "| MLP step | ms | 2 | 4 | 3 | 2.2 | 1 | 1 | 1.10 |" in lines
    (short,) = report.shortfalls("card", [figures])
    assert short == "Short of its target: MLP step, 1.10 against 1.2"
    assert lines[-1] == "| MLP step | 0.5 | 1 | 0.75 | 0.55 | 0.25 | 0.25 |"


def test_a_failure_is_named_and_leaves_the_figures_of_the_others():
    text = report.card_tables(figures_of("card", jax={"gelu": 4}), ["Tapewire at `gelu`"])
    assert "| GELU | ms |  | 4 |  |  |  |  |  |" in text
    assert text.endswith("Tapewire at `gelu`.")


def test_two_rows_hold_tapewire_to_itself():
    ours = {"nested": 3, "unrolled": 2, "restart": 1, "restart-cold": 4}
    rows = report.table("device", [figures_of("device", tapewire=ours)]).splitlines()[2:]
    assert [x.split(" | ")[-1] for x in rows] == ["0.67 |", "4.00 |"]


def test_the_lead_is_the_median_of_those_within_each_round():
    times = (1, 3), (2, 8), (4, 2)
    rounds = [figures_of("device", tapewire={"adam": x}, jax={"adam": y}) for x, y in times]
    row = report.table("device", rounds).splitlines()[-1]
    assert row == "| Adam | ms | 2 | 3 |  |  | 3.00 | 0.50 to 4.00 |"


@pytest.mark.parametrize("section", ["machine", "wire", "device", "card", "serving", "length"])
def test_filling_a_section_of_the_page_leaves_the_rest(section, tmp_path):
    page, before = tmp_path / "page.md", runner.PAGE.read_text()
    page.write_text(before)
    report.fill(page, section, r"new \1")
    head, _, tail = re.split(f"<!-- /?{section} -->", before)
    assert page.read_text() == f"{head}<!-- {section} -->\nnew \\1\n<!-- /{section} -->{tail}"
