"""Draws the speed-ups from the benchmark's table, with one dot for each row."""

from pathlib import Path
from typing import Any

from jax_metal_ops._src.cases import ENTRIES

_COLOURS = {"float32": "#0072b2", "bfloat16": "#d55e00", "uint8": "#009e73"}


def draw(results: dict[str, Any], path: Path) -> None:
    """The file's suffix decides its format."""
    import matplotlib.figure  # It is optional, and only this function needs it.

    rows = results["rows"]
    ops = list(dict.fromkeys(row["op"] for row in rows))
    figure = matplotlib.figure.Figure(figsize=(8, 1.4 + 0.28 * len(ops)), layout="constrained")
    axes = figure.subplots()
    for offset, (dtype, colour) in zip((-0.15, 0.15, 0), _COLOURS.items(), strict=True):
        if chosen := [row for row in rows if row["dtype"] == dtype]:
            speedups = [row["speedup"]["jax"] for row in chosen]
            heights = [ops.index(row["op"]) + offset for row in chosen]
            axes.scatter(speedups, heights, 22, colour, alpha=0.7, linewidths=0, label=dtype)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed-up over jitted JAX, one dot for each shape")
    titles = {each.name: each.title for entry in ENTRIES.values() for each in entry.benchmarks}
    axes.set_yticks(range(len(ops)), [titles[op] or op for op in ops])
    axes.invert_yaxis()
    axes.set_title(results["machine"][results["platform"]])
    axes.grid(alpha=0.25)
    axes.legend()
    # An SVG stays small, and its diffs short, if it stores text as text and has no date.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
