"""The figures as Markdown tables, and as a chart.

A round's figures are a dict by contender, of dicts by figure.
"""

import re
import statistics

import matplotlib
from matplotlib.figure import Figure

from benchmarks.goals import CONTENDERS, GOALS, lead
from benchmarks.runner import PAGE


def number(value):
    """To three significant figures; empty for None."""
    return "" if value is None else f"{float(f'{value:.3g}'):,g}"


def markdown(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def medians(rounds):
    return {
        name: {figure: statistics.median(x[name][figure] for x in rounds) for figure in found}
        for name, found in rounds[0].items()
    }


def _range(goal, rounds):
    leads = [lead(goal, x) for x in rounds]
    return min(leads), max(leads)


def table(suite, rounds):
    """A row for each goal that anyone has a figure for. The lead is between the medians."""
    names, figures = CONTENDERS[suite], medians(rounds)
    rows = [["Workload", "Unit", *names.values(), "Lead", "By round"]]
    for goal in GOALS[suite]:
        values, leads = [number(figures[x].get(goal.figure)) for x in names], ["", ""]
        if (ratio := lead(goal, figures)) is not None:
            leads = [f"{ratio:.2f}", "{:.2f} to {:.2f}".format(*_range(goal, rounds))]
        if any(values):
            rows.append([goal.label, goal.unit, *values, *leads])
    return markdown(rows if len(rounds) > 1 else [row[:-1] for row in rows])


def shortfalls(suite, figures):
    """A line for each lead below its target. They are for the terminal, and not for the docs."""
    leads = [(goal, lead(goal, figures)) for goal in GOALS[suite]]
    return [
        f"Short of its target: {goal.label}, {ratio:.2f} against {goal.target:.3g}"
        for goal, ratio in leads
        if ratio is not None and ratio < goal.target
    ]


def card_tables(figures, failures):
    """The times, the memory, and who failed at what."""
    names = CONTENDERS["card"]
    rows = [["Memory held, GB", *names.values()]]
    for goal in GOALS["card"]:
        if any(values := [number(figures[x].get(f"{goal.figure}-memory")) for x in names]):
            rows.append([goal.label, *values])
    parts = [table("card", [figures]), markdown(rows)]
    if failures:
        parts.append(f"**These failed, and count in no lead:** {'; '.join(failures)}.")
    return "\n\n".join(parts)


def fill(page, section, text):
    """Replace what stands between the page's two marks for this section."""
    marks = rf"(?s)(<!-- {section} -->\n).*?(<!-- /{section} -->)"
    filled, count = re.subn(marks, lambda x: f"{x[1]}{text}\n{x[2]}", page.read_text())
    if not count:
        raise LookupError(f"{page} has no marks for the section {section!r}")
    page.write_text(filled)


def publish(section, rows):
    """Print a table, and put it in its place in the docs."""
    print(text := markdown(rows))
    fill(PAGE, section, text)


def _draw(axes, suite, rounds):
    """A bar from 1 to each lead over a peer, and a line across its rounds."""
    figures = medians(rounds)
    goals = [x for x in GOALS[suite][::-1] if x.is_against_a_peer and lead(x, figures)]
    for goal in goals:
        ratio, (low, high) = lead(goal, figures), _range(goal, rounds)
        axes.barh(goal.label, ratio - 1, left=1, color="#2a7f62" if ratio >= 1 else "#c8553d")
        axes.hlines(goal.label, low, high, color="black", linewidth=1)
        place = max(high, ratio, 1), goal.label
        axes.annotate(f"{ratio:.2f}", place, (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Tapewire's lead, in times; lines span the rounds")
    axes.use_sticky_edges = False
    axes.margins(x=0.15, y=0.02)


def chart(results, path):
    """`results` has the rounds of each suite."""
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    titles = {"wire": "Over the wire, against the best peer", "device": "On the CPU, against JAX"}
    for axes, (suite, rounds) in zip(figure.subplots(1, 2), results.items(), strict=True):
        _draw(axes, suite, rounds)
        axes.set_title(titles[suite])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tapewire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
