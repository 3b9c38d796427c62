"""The command line."""

import argparse
import os
import platform
import sys
from pathlib import Path

from jax_metal_ops._src.backends import NAMES, why_unavailable
from jax_metal_ops._src.dispatch.crossovers import KINDS

from . import check, machine, tune
from .bench import report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_metal_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, devices, and what can run on them")
    checks = commands.add_parser("check", help="compare every implementation with NumPy in float64")
    checks.add_argument("--implementation", choices=NAMES, help="check only this one")
    bench = commands.add_parser("bench", help="time the kernels against JAX and other libraries")
    bench.add_argument(
        "--platform", choices=["cpu", "cuda"], help="where to run (default: JAX's own choice)"
    )
    bench.add_argument(
        "--filter",
        metavar="TEXT",
        default="",
        help="run only the rows whose name contains each word of TEXT",
    )
    bench.add_argument(
        "--scale", metavar="N", type=int, default=1, help="make each first axis N times as long"
    )
    bench.add_argument(
        "--json",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=Path("-"),
        help="also write the results as JSON; with no FILE, print that instead of the table",
    )
    bench.add_argument(
        "--chart", metavar="FILE", type=Path, help="also draw the speed-ups; needs matplotlib"
    )
    bench.add_argument(
        "--sweep",
        metavar="N",
        type=int,
        nargs="?",
        const=300,
        help="instead, time the default on N random cases inside expressions (default: 300)",
    )
    bench.add_argument("--seed", type=int, default=0, help="which cases the sweep draws")
    bench.add_argument("--implementation", choices=NAMES, help="sweep this, not the default")
    tuning = commands.add_parser(
        "tune", help="find where Metal, the CPU kernels and XLA cross, and print the settings"
    )
    tuning.add_argument(
        "--only", metavar="KIND", nargs="+", choices=sorted(KINDS), help="some of: %(choices)s"
    )
    return parser


def _restart_with_huge_pages() -> None:
    """Page faults on fresh outputs would swamp XLA's times. glibc reads this only at start-up."""
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if (name := getattr(arguments, "implementation", None)) and (reason := why_unavailable(name)):
        parser.error(f"implementation {name!r} is not available: {reason}")
    if arguments.command == "info":
        print(machine.report())
        return 0
    if arguments.command == "check":
        return 0 if check.run(arguments.implementation) else 1
    _restart_with_huge_pages()
    if arguments.command == "tune":
        if reason := why_unavailable("cpu"):
            parser.error(f"there are no kernels to tune: {reason}")
        print(tune.run(report.progress, arguments.only or sorted(KINDS)))
        return 0
    try:
        report.run(arguments)
    except report.CannotRun as error:
        parser.error(str(error))
    return 0
