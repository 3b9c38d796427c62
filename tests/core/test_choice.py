"""Tests when a call that names no implementation takes a kernel."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from jax_metal_ops._src import compat, dispatch
from jax_metal_ops._src.dispatch import Candidate, Crossovers, Verdict, Work, crossovers, settings
from jax_metal_ops._src.dispatch.crossovers import HALF, KINDS, ROWS, Crossover, at_least, judge
from jax_metal_ops._src.tools import calls
from jax_metal_ops._src.tools.bench import programs, rows
from tests import data, reference
from tests.backends import Backend
from tests.meshes import mesh_on_any_jax

pytestmark = [pytest.mark.real_xla, pytest.mark.usefixtures("on_the_cpu")]

F32, BF16 = np.dtype("float32"), np.dtype(jnp.bfloat16)
PLATFORMS = "cpu", "cuda"
TABLE = Crossovers(
    "any",
    cpu=[
        Crossover("rows", 100, lengths=at_least(8), widths=ROWS, reread=False),
        Crossover("halves", 1000, dtypes=HALF, computed=True),
        Crossover("past", 1, computed=True, versions=compat.Versions(end=(0, 1))),
    ],
)


@pytest.fixture
def only_in_memory(monkeypatch):
    """Lets every kernel win, unless it would give up a fusion."""

    def judge_by_one_row(platform, work, is_computed, _):
        table = Crossovers("any", cpu=[Crossover("any", 1, reread=False)])
        return judge(platform, work._replace(crossovers=table), is_computed, {})

    monkeypatch.setattr(crossovers, "judge", judge_by_one_row)


def test_the_first_candidate_that_accepts_is_taken_with_the_reasons_so_far():
    verdicts = Verdict(False, "slow"), None, Verdict(True, "fast"), Verdict(True, "last")
    candidates = [Candidate(str(i), lambda _, v=verdict: v) for i, verdict in enumerate(verdicts)]
    assert dispatch.decide(candidates, None) == (candidates[2], "slow; fast")


@pytest.mark.parametrize(
    "work, is_computed, takes_kernel, reason",
    [
        (Work(TABLE, F32, 100, 8), False, True, "wins from 100 elements, and this has 100"),
        (Work(TABLE, F32, 99, 8), False, False, "XLA wins below 100 elements, and this has 99"),
        (Work(TABLE, F32, 100, 8), True, False, "XLA can fuse away"),
        (Work(TABLE, F32, 100, 7), False, False, "gains too little"),
        (Work(TABLE, F32, 100, 8, is_reread=True), False, False, "with its derivative"),
        (Work(TABLE, BF16, 1000, 8, is_reread=True), False, True, "from 1000"),
        (Work(TABLE, F32, 100, 8, 2), False, False, "gains too little"),
        (Work(TABLE, np.dtype("int16"), 1000, 7), False, False, "gains too little"),
        (Work(TABLE, BF16, 999, 8), True, False, "below 1000"),
        (Work(TABLE, BF16, 1000, 7), True, True, "from 1000"),
        (Work(TABLE, F32, 2**70, 2**70), False, True, "from 100"),
    ],
)
def test_the_rule(work, is_computed, takes_kernel, reason):
    verdict = judge("cpu", work, is_computed, {})
    assert verdict.accepts == takes_kernel and reason in verdict.reason


SIZES = st.integers(0, 30).map(lambda power: 2**power)
TABLES = st.sampled_from(sorted(KINDS)).map(KINDS.get)


@given(
    st.sampled_from(PLATFORMS), st.builds(Work, TABLES, st.sampled_from([F32, BF16]), *[SIZES] * 3)
)
def test_more_lines_or_less_fusion_never_give_up_a_kernel(platform, work):
    """So if a whole array is left to XLA, none of its shards would want a kernel."""
    calls = (work, True), (work, False), (work._replace(size=2**40), False)
    taken = [judge(platform, *each, {}).accepts for each in calls]
    assert taken == sorted(taken)


def parsed(monkeypatch, setting):
    built_in = {"kind.rows": 100, "kind.halves": 1000, "other": 1}
    monkeypatch.setenv(settings.VARIABLES["cpu"], setting)
    monkeypatch.setattr(settings, "built_in", lambda _: built_in)
    return settings.cpu_sizes.__wrapped__()


@pytest.mark.parametrize(
    "setting, sizes",
    [
        ("", [100, 1000, 1]),
        ("7", [7, 7, 7]),
        ("kind=5,kind.halves=6", [5, 6, 1]),
        ("kind.rows=0,other=2,", [0, 1000, 2]),
    ],
)
def test_a_setting_replaces_sizes(monkeypatch, setting, sizes):
    assert list(parsed(monkeypatch, setting).values()) == sizes


@pytest.mark.parametrize("setting", ["8MB", "cosine=1", "kind=-1", "kind.wide=1", "kind=²"])
def test_a_bad_setting_is_named(monkeypatch, setting):
    with pytest.raises(ValueError, match=f"MIN_SIZE .* not '{setting}'.* kind.rows, "):
        parsed(monkeypatch, setting)


def summed(x):
    return jmo.sum(x, -1)


@pytest.mark.usefixtures("only_in_memory")
@pytest.mark.parametrize(
    "function, expected",
    [
        (summed, ["cpu"]),
        (jax.jit(summed), ["cpu"]),
        (lambda x: summed(x @ x), ["cpu"]),
        (lambda x: summed(x.reshape(4, 1, 16)[None]), ["cpu"]),
        (lambda x: summed(jmo.softmax(x)), ["cpu", "cpu"]),
        (lambda x: summed(jax.jit(lambda a, b: (a + 1, b))(x, x @ x)[1]), ["cpu"]),
        (lambda x: jmo.argmax(summed(x * x)), ["xla", "cpu"]),
        (lambda x: summed(x.T), ["xla"]),
        (lambda x: summed(jnp.broadcast_to(x, (3, 8, 8))), ["xla"]),
        (lambda x: summed(jnp.where(x > 0, x, 0)), ["xla"]),
        (lambda x: jax.jit(summed)(x * x), ["xla"]),
        (lambda x: lax.map(summed, x), ["xla"]),
        (lambda x: jmo.cross_entropy(x, np.arange(8)), ["cpu"]),
        (jax.grad(lambda x: jmo.cross_entropy(x, np.arange(8)).sum()), ["cpu", "cpu"]),
        (lambda x: jmo.sample(jax.random.key(0), x.ravel()), ["cpu"]),
        (lambda x: jax.vjp(jmo.softmax, x)[1](x), ["cpu", "cpu"]),
        (lambda x: jax.vjp(jmo.softmax, x)[1](x * x), ["cpu", "xla"]),
        (jmo.log_softmax, ["cpu"]),
        (lambda x: jax.jvp(jmo.log_softmax, (x,), (x * x,)), ["xla", "xla"]),
        (lambda x: (x, jmo.ones((9, 8))), ["cpu"]),
        (lambda x: x + jmo.ones((8, 8)), ["xla"]),
        (lambda x: x @ jmo.ones((8, 9)) @ jmo.ones((9, 8)), ["xla", "xla"]),
    ],
)
def test_it_sees_what_could_fuse(function, expected):
    told = jmo.explain(function, data.values((8, 8)))
    assert [call.implementation for call in told.calls] == expected
    assert ("cpu" in told.implementation) == ("cpu" in expected)


@pytest.mark.skipif(not compat.FUSES_PRODUCTS, reason="this jax stores every matrix product")
def test_attention_by_hand_needs_no_more_memory_than_with_jax():
    [program] = (each for each in programs.PROGRAMS if each.name == "attention by hand")
    lowered = program.of_ours(None), program.of_jax()
    ours, theirs = (each.compile().memory_analysis().temp_size_in_bytes for each in lowered)
    assert ours < 1.1 * theirs


@pytest.mark.skipif(not compat.FUSES_PRODUCTS, reason="this jax stores every matrix product")
@pytest.mark.parametrize(
    "function, rows, expected",
    [
        (lambda x, w: jmo.softmax(x @ w) @ w.T, 4096, "xla"),
        (lambda x, w: jmo.softmax(x @ w) @ w.T, 1024, "cpu"),
        (lambda x, w: jmo.softmax(x @ w, is_causal=True) @ w.T, 4096, "cpu"),
        (lambda x, w: jmo.softmax(x @ w + w[0]), 4096, "cpu"),
        (lambda x, w: jmo.sum(x @ w, 0), 1024, "xla"),
        (lambda x, w: jmo.argmax(x @ w, 1), 4096, "cpu"),
    ],
)
def test_it_leaves_to_xla_what_that_fuses_with_a_matrix_product(function, rows, expected):
    types = (jax.ShapeDtypeStruct(shape, F32) for shape in ((rows, 64), (64, 1000)))
    assert jmo.explain(function, *types).implementation == expected


@pytest.mark.parametrize(
    "function, rows, expected",
    [
        (lambda x: jmo.mean(x, 1, keepdims=True), 4096, "cpu"),
        (lambda x: x - jmo.mean(x, 1, keepdims=True), 4096, "xla"),
        (lambda x: x - jmo.mean(x, 1, keepdims=True), 1024, "cpu"),
        (lambda x: x - jmo.var(x, 1, keepdims=True), 4096, "cpu"),
    ],
)
def test_it_leaves_to_xla_a_large_mean_that_is_broadcast_back(function, rows, expected):
    [call] = jmo.explain(function, jax.ShapeDtypeStruct((rows, 100), F32)).calls
    assert call.implementation == expected
    assert ("broadcasts its result" in call.reason) == (expected == "xla")


@pytest.mark.parametrize("op", [jmo.softmax, jmo.log_softmax])
@pytest.mark.parametrize(
    "computed, length, expected",
    [
        (lambda x: x, 100, "cpu"),
        (lambda x: x + 1, 100, "xla"),
        (lambda x: x * 3, 100, "cpu"),
        (lambda x: x + 1, 1000, "cpu"),
    ],
)
def test_it_leaves_to_xla_short_computed_rows_that_need_no_guard(op, computed, length, expected):
    x = jax.ShapeDtypeStruct((1000, length), F32)
    assert jmo.explain(lambda x: op(computed(x)), x).implementation == expected


@pytest.mark.parametrize(
    "keys, score_mod, expected",
    [
        (8, None, "cpu"),
        (8, lambda s, *_: jnp.tanh(s), "xla"),
        (64, lambda s, *_: jnp.tanh(s), "cpu"),
    ],
)
def test_a_function_of_a_few_keys_is_left_to_xla(keys, score_mod, expected):
    def attend(query, key):
        return jmo.dot_product_attention(query, key, key, score_mod=score_mod)

    types = (jax.ShapeDtypeStruct((1, n, 1, 16), F32) for n in (2000, keys))
    assert jmo.explain(attend, *types).implementation == expected


@pytest.mark.parametrize("length, filters", [(2, {}), (16, dict(min_p=0.2)), (8, dict(top_p=0.7))])
def test_short_rows_take_only_their_noise_from_a_kernel(length, filters):
    key, x = np.uint32([5, 6]), data.values((3000, length))
    with Backend("cpu").expecting_kernels("fill"):
        actual = np.asarray(jax.jit(lambda key, x: jmo.sample(key, x, **filters))(key, x))
    np.testing.assert_array_equal(actual, Backend("cpu").run(jmo.sample, key, x, **filters))


@pytest.mark.usefixtures("only_in_memory")
def test_a_named_implementation_runs_its_kernel_whatever_it_gives_up():
    x = data.values((2, 2))
    reference.assert_close(
        Backend("cpu").run(lambda x, **how: jmo.sum(x * x, **how), x), (x * x).sum()
    )


@pytest.mark.parametrize("program", programs.PROGRAMS, ids=str)
def test_a_small_program_keeps_its_answer(program):
    ours = program.of_ours(None)
    stores_products = program.name == "attention by hand" and not compat.FUSES_PRODUCTS
    assert calls.has_kernel(ours) == (
        program.name in ("k-means", "optimal transport") or stores_products
    )
    actual, expected = (each.compile()(*program.arguments()) for each in (ours, program.of_jax()))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def work_of(row):
    """Measures a row of the benchmark that reduces or normalises one array."""
    dtype, shape, axis, *_ = row.case
    axes = range(len(shape)) if axis is None else [axis % len(shape)]
    return Work.on_lines(KINDS[row.benchmark.name], jnp.dtype(dtype), shape, axes)


@pytest.mark.parametrize(
    "platform, words",
    [
        *(
            ("cpu", name)
            for name in ("softmax", "causal", "backward", "argmax", "logsumexp", "var")
        ),
        *(("cpu", words) for words in ("sum axis=0", "sum 64x", "max float32 64x")),
        *(("cuda", name) for name in ("logsumexp", "causal", "backward", "argmax bfloat16")),
        *(
            ("cuda", f"softmax {shape}")
            for shape in ("x77", "x2049", "x50257", "x128256", "axis=0")
        ),
        *(("cuda", words) for words in ("var axis=0", "var all", "sum bfloat16 x4099 axis=0")),
    ],
)
def test_the_benchmarks_clear_wins_are_the_default(platform, words):
    name, *rest = words.split()
    chosen = [
        row
        for row in rows.every_row(platform == "cuda")
        if row.benchmark.name == name and all(word in str(row) for word in rest)
    ]
    taken = {judge(platform, work_of(row), False, {}).accepts for row in chosen}
    assert taken == {True}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_top_k_is_the_default_in_its_benchmark(platform):
    chosen = [row for row in rows.every_row(platform == "cuda") if row.benchmark.name == "top_k"]
    works = [work_of(row)._replace(selected=row.case.setting.k) for row in chosen]
    assert {judge(platform, work, True, {}).accepts for work in works} == {True}


@pytest.mark.parametrize(
    "lines, k, takes_kernel", [(1, 1000, True), (1, 4000, False), (8, 4000, True), (8, 9000, False)]
)
def test_on_a_gpu_a_large_k_needs_many_rows(lines, k, takes_kernel):
    work = Work.on_lines(KINDS["top_k"], F32, (lines, 128256), [1])._replace(selected=k)
    assert judge("cuda", work, False, {}).accepts == takes_kernel


@pytest.mark.skipif(not compat.PARTITIONS, reason="this jax cannot shard the kernels")
@pytest.mark.parametrize("count, takes_kernel", [(16, False), (64, True)])
def test_a_shard_is_judged_by_its_own_size(count, takes_kernel):
    x = data.values((count, 256))
    sharded = jax.device_put(x, NamedSharding(mesh_on_any_jax(), P(("a", "b"))))
    assert jmo.explain(jmo.logsumexp, x, -1).implementation == "cpu"
    with Backend("cpu" if takes_kernel else "xla").expecting_kernels():
        actual = np.asarray(jax.jit(lambda x: jmo.logsumexp(x, -1))(sharded))
    reference.assert_close(actual, reference.reduce("logsumexp", x, (1,)))
