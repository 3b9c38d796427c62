"""The command line."""

import argparse
import os
import platform
import sys
from pathlib import Path

from jax_metal_ops._src.core.implementations import NAMES, check_implementation
from jax_metal_ops._src.tools import check, machine
from jax_metal_ops._src.tools.bench import report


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
    return parser


def _restart_with_huge_pages() -> None:
    """Page faults on fresh outputs would swamp XLA's times. glibc reads this only at start-up."""
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.command == "info":
        print(machine.report())
        return 0
    if arguments.command == "check":
        try:
            check_implementation(arguments.implementation)
        except RuntimeError as error:
            parser.error(str(error))
        return 0 if check.run(arguments.implementation) else 1
    _restart_with_huge_pages()
    try:
        report.run(arguments)
    except report.CannotRun as error:
        parser.error(str(error))
    return 0
