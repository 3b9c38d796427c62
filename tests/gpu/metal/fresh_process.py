"""Runs a function in a process that has not yet loaded the extension.

The Metal runtime keeps its device, its pipelines and its one warning until the process ends, so
each test of a fault needs a process of its own. Importing JAX would take most of that process's
time, so the processes are forked from a server that has imported JAX but has not started it.
"""

import concurrent.futures
import multiprocessing
import os
import signal
import tempfile

import jax

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "hypothesis", "pytest"])


def _prepare(environment, stderr_path):
    signal.alarm(120)
    os.environ.update(environment)
    jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])  # JAX has already read it.
    os.dup2(os.open(stderr_path, os.O_WRONLY), 2)


def run(function, arguments, environment):
    """Returns the function's result, and what the process wrote to standard error."""
    with tempfile.NamedTemporaryFile("r") as stderr:
        setup = dict(environment), stderr.name
        with concurrent.futures.ProcessPoolExecutor(1, _CONTEXT, _prepare, setup) as process:
            result = process.submit(function, *arguments).result()
        return result, stderr.read()
