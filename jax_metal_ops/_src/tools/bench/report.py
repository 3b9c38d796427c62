"""Runs the benchmark and prints its table."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._src.core.cases import Case, is_installed, jitted, make_input
from jax_metal_ops._src.core.implementations import obstacle
from jax_metal_ops._src.tools import machine
from jax_metal_ops._src.tools.bench import chart, clocks, crossover
from jax_metal_ops._src.tools.bench.rows import Row, every_row


class CannotRun(Exception):
    """The command line asks for something that this machine lacks."""


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _bandwidths(clock: clocks.Clock, rows: int) -> dict[str, float]:
    """Bytes a second for XLA's plainest copy and read, counting reads and writes."""
    x = make_input(Case("float32", (rows, 4096), None))
    reads = jitted(jnp.sum, x, axis=1) + jitted(jnp.sum, x)
    times = clock({"copy": jitted(jnp.negative, x), "read": reads})
    return {"copy": 2 * x.nbytes / times["copy"], "read": x.nbytes / times["read"]}


def _peers(platform: str) -> list[str]:
    peers = ["jax", "tuned jax"]
    if is_installed("torch") and (
        platform == "cpu" or importlib.import_module("torch").cuda.is_available()
    ):
        peers.append("torch")
    if platform == "cpu" and obstacle("metal") is None:
        peers += ["cpu", "metal"]
        # The build needs only mlx-metal, whose files make "mlx" look installed.
        if is_installed("mlx") and is_installed("mlx.core"):
            peers.append("mlx")
    return peers


def _timed(
    row: Row, clock: clocks.Clock, peers: list[str], bandwidths: dict[str, float]
) -> dict[str, Any]:
    seconds = clock(row.ways(["ours", *peers]))
    floor = row.least_bytes / bandwidths["copy" if row.benchmark.passes else "read"]
    return {
        "name": str(row),
        "op": row.benchmark.name,
        **{field: getattr(row.case, field) for field in ("dtype", "shape", "axis")},
        "microseconds": {name: time * 1e6 for name, time in seconds.items()},
        "speedup": {name: seconds[name] / seconds["ours"] for name in peers if name in seconds},
        "gigabytes_per_second": row.least_bytes / seconds["ours"] / 1e9,
        "bandwidth_share": floor / seconds["ours"],
    }


def _table(results: dict[str, Any]) -> str:
    lines = [f"{key}: {value}" for key, value in results["machine"].items()]
    rates = ", ".join(
        f"{kind} {rate / 1e9:.0f} GB/s" for kind, rate in results["bandwidth"].items()
    )
    lines += [f"bandwidth on {results['platform']}: {rates}", ""]
    peers = list(dict.fromkeys(peer for row in results["rows"] for peer in row["speedup"]))
    header = f"{'':<44}{'ours, us':>10}{'GB/s':>8}{'bandwidth':>11}"
    lines.append(header + "".join(f"{'vs ' + peer:>14}" for peer in peers))
    for row in results["rows"]:
        ours = (
            f"{row['name']:<44}{row['microseconds']['ours']:>10.1f}"
            f"{row['gigabytes_per_second']:>8.1f}{row['bandwidth_share']:>11.0%}"
        )
        ratios = (f"{row['speedup'][p]:.2f}x" if p in row["speedup"] else "-" for p in peers)
        lines.append(ours + "".join(f"{ratio:>14}" for ratio in ratios))
    if crossovers := results.get("crossover_bytes"):
        lines += ["", "Metal beats the CPU kernels:"]
        for op, size in crossovers.items():
            lines.append(
                f"  {op}: " + ("never" if size == crossover.NEVER else f"from {size} bytes")
            )
        lines += ["To apply this:", f"  export {crossover.setting(crossovers)}"]
    return "\n".join(lines)


def run(options: argparse.Namespace) -> None:
    words, scale = options.filter.split(), options.scale
    json_path, chart_path = options.json, options.chart
    # PyTorch needs some of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform = options.platform or ("cpu" if obstacle("cuda") else "cuda")
    if reason := obstacle(platform):
        raise CannotRun(f"cannot run on {platform}: {reason}")
    if scale < 1:
        raise CannotRun("the scale must be at least 1")
    for path in (json_path, chart_path):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise CannotRun(f"cannot write to {path}")
    if chart_path and chart_path.suffix not in (".svg", ".png", ".pdf"):
        raise CannotRun("the chart must be an .svg, .png or .pdf file")
    if chart_path and not is_installed("matplotlib"):
        raise CannotRun("the chart needs matplotlib")
    on_gpu = platform == "cuda"
    chosen = [r.scaled(scale) for r in every_row(on_gpu) if all(word in str(r) for word in words)]
    if not chosen:
        raise CannotRun(f"no row's name contains {' and '.join(words)}")

    clock = clocks.on_gpu if on_gpu else clocks.on_host
    results: dict[str, Any] = {"machine": machine.describe(), "platform": platform, "rows": []}
    with jax.default_device(jax.devices(platform)[0]):
        peers = _peers(platform)
        results["bandwidth"] = _bandwidths(clock, 65536 if on_gpu else 1024)
        for number, row in enumerate(chosen, 1):
            _progress(f"[{number}/{len(chosen)}] {row}")
            results["rows"].append(_timed(row, clock, peers, results["bandwidth"]))
        if "metal" in peers:
            names = {row.benchmark.name for row in chosen}
            results["crossover_bytes"] = crossover.measure(_progress, names)

    print(json.dumps(results, indent=1) if json_path == Path("-") else _table(results))
    if json_path and json_path != Path("-"):
        json_path.write_text(json.dumps(results, indent=1) + "\n")
    if chart_path:
        chart.draw(results, chart_path)
