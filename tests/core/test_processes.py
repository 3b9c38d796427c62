"""Tests that need processes of their own: jax.distributed, the persistent cache, and exiting.

Each process runs one function of this file.
"""

import functools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from tests import reference
from tests.backends import CPU
from tests.calls import CALLS, X, assert_same, every_target, everything, exchanges, jit
from tests.commands import python
from tests.fresh_process import script
from tests.meshes import kernels
from tests.reference import assert_close

KEY = np.uint32([0, 7])


def last_line(function, *arguments, run=script):
    code = "from tests.backends import kernels_at_any_size\n"
    code += f"from {__name__} import {function.__name__} as function\n"
    code += f"with kernels_at_any_size(): function(*{arguments})"
    process = run(code, JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()[-1]


def one_host(address, number):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
    names = ["softmax causal", "cross_entropy", "var", "argmax", "sample", "sparsify", "uniform"]
    function = functools.partial(everything, key=KEY, calls={name: CALLS[name] for name in names})
    expected = jit(function)(X)
    # First each process holds half of every line, and then it holds half of the rows.
    for spec in (P(None, "device", "process"), P(None, "process")):
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("process", "device"))
        x = jax.make_array_from_callback(X.shape, NamedSharding(mesh, spec), X.__getitem__)
        compiled = jit(function).lower(x).compile()
        if compat.PARTITIONS:
            assert kernels(compiled.as_text())
            assert bool(exchanges(compiled.as_text())) == (len(spec) == 3)
        for name, results in compiled(x).items():
            for result, whole in zip(results, expected[name], strict=True):
                for shard in result.addressable_shards:
                    assert_same({name: [shard.data]}, {name: [np.asarray(whole)[shard.index]]})
    print(jax.process_count(), "processes agree")
    jax.distributed.shutdown()  # The hosts wait for each other here.


def test_two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        lines = pool.map(functools.partial(last_line, one_host, address), range(2))
    assert list(lines) == ["2 processes agree"] * 2


def with_the_cache(folder):
    # With six devices, the mesh's axes differ in size.
    jax.config.update("jax_num_cpu_devices", 6)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with CPU.expecting_kernels():
        results = jax.block_until_ready(jit(every_target)(X, KEY))

    x, mesh = X[0, :6], Mesh(np.reshape(jax.devices(), (3, 2)), ("a", "b"))

    def check(op, spec, largest_exchange):
        sharded = jax.device_put(x, NamedSharding(mesh, spec))
        compiled = jit(lambda x: getattr(jmo, op)(x, -1)).lower(sharded).compile()
        assert_close(compiled(sharded), reference.reduce(op, x, (1,)))
        if compat.PARTITIONS:
            text = compiled.as_text()
            assert kernels(text)
            assert max((size for _, size in exchanges(text)), default=0) == largest_exchange

    check("max", P("a"), 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    # These two programs differ only in what their callbacks do.
    check("max", P("a", "b"), 2)
    check("min", P("a", "b"), 2)
    hits = sum(event.endswith("cache_hits") for event in events)
    print(hits, *(np.asarray(y).tobytes().hex() for y in jax.tree.leaves(results)))


def test_the_persistent_cache(tmp_path):
    first, second = (last_line(with_the_cache, str(tmp_path)).split() for _ in range(2))
    assert (first[0], second[0]) == ("0", "4")
    assert first[1:] == second[1:]


def exit_during_calls():
    softmax = functools.partial(jmo.softmax, implementation="cpu")
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: softmax(x), x))
    loop(X, 1).block_until_ready()
    threading.Thread(target=lambda: loop(X, 2**30).block_until_ready(), daemon=True).start()
    time.sleep(0.3)
    print("exiting")


def test_exiting_frees_nothing_that_a_call_still_reads(monkeypatch):
    # glibc then overwrites memory as it is freed.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0")
    # A forked process would skip the teardown that is under test.
    assert last_line(exit_during_calls, run=functools.partial(python, "-c")) == "exiting"
