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


def _median(rounds, contender, figure):
    found = [x[contender][figure] for x in rounds if figure in x[contender]]
    return statistics.median(found) if found else None


def _leads(goal, rounds):
    """The median, the lowest and the highest of the rounds' leads; empty if there are none."""
    found = [*filter(None, (lead(goal, x) for x in rounds))]
    return (statistics.median(found), min(found), max(found)) if found else ()


def table(suite, rounds):
    """A row for each goal that anyone has a figure for. Leads are taken within a round."""
    names = CONTENDERS[suite]
    rows = [["Workload", "Unit", *names.values(), "Lead", "By round"]]
    for goal in GOALS[suite]:
        values, shown = [number(_median(rounds, x, goal.figure)) for x in names], ["", ""]
        if leads := _leads(goal, rounds):
            shown = [f"{leads[0]:.2f}", f"{leads[1]:.2f} to {leads[2]:.2f}"]
        if any(values):
            rows.append([goal.label, goal.unit, *values, *shown])
    return markdown(rows if len(rounds) > 1 else [row[:-1] for row in rows])


def shortfalls(suite, rounds):
    """A line for each lead below its target. They are for the terminal, and not for the docs."""
    return [
        f"Short of its target: {goal.label}, {leads[0]:.2f} against {goal.target:.3g}"
        for goal in GOALS[suite]
        if (leads := _leads(goal, rounds)) and leads[0] < goal.target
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
    goals = [x for x in GOALS[suite][::-1] if x.is_against_a_peer and _leads(x, rounds)]
    for goal in goals:
        ratio, low, high = _leads(goal, rounds)
        axes.barh(goal.label, ratio - 1, left=1, color="#2a7f62" if ratio >= 1 else "#c8553d")
        axes.hlines(goal.label, low, high, color="black", linewidth=1)
        place = max(high, 1), goal.label
        axes.annotate(f"{ratio:.2f}", place, (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.15, y=0.02)


def chart(results, path):
    """`results` has the rounds of each suite."""
    figure = Figure(figsize=(9, 8), layout="constrained")
    titles = {
        "wire": "Over the wire, against the best peer",
        "device": "On the CPU, against JAX unless PyTorch is named",
    }
    panels = figure.subplots(2, sharex=True, height_ratios=(1, 3))
    for axes, (suite, rounds) in zip(panels, results.items(), strict=True):
        _draw(axes, suite, rounds)
        axes.set_title(titles[suite])
    panels[-1].set_xlabel("Tapewire's lead, in times; lines span the rounds")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tapewire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
