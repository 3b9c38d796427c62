"""The programs in examples/ and the Python blocks in the manual all run."""

import contextlib
import importlib
import re
import runpy
import sys
from unittest import mock

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

from jax_metal_ops._src import dispatch
from tests.backends import launches_since
from tests.commands import ROOT

RECIPES = ROOT / "docs/recipes.md"
PAIRWISE_RECIPES = ROOT / "docs/pairwise-recipes.md"
ATTENTION_RECIPES = ROOT / "docs/attention-recipes.md"
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text() and not page.name.endswith("recipes.md")
]


@pytest.mark.usefixtures("kernels_by_default")
def test_training_follows_plain_jax(exact_products):
    """The products are exact because two ways of rounding to TF32 would drift apart."""
    example = runpy.run_path(str(ROOT / "examples" / "train.py"))
    sizes = dict(steps=25, rows=4, length=33, vocabulary=101)
    plain, *_ = example["train"](example["PLAIN"], **sizes)
    before = native.counts()
    ours, *_ = example["train"](example["OURS"], **sizes)
    [strategies] = launches_since(before).values()
    assert {"attention_gradient", "fill"} <= set(strategies)
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, plain, rtol=2e-3)


@pytest.fixture
def demo(monkeypatch):
    """The demo's module, with a tiny model, and as if Hugging Face's client were missing."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    demo = importlib.import_module("demo")
    monkeypatch.setattr(demo, "CONFIG", demo.llama.Config(1, 4, 2, 16, 32, 256))
    monkeypatch.setattr(demo, "TIMING_SECONDS", {"cpu": 0, "gpu": 0})
    return demo


@pytest.mark.parametrize("flags", [[], pytest.param(["--long"], marks=pytest.mark.slow)], ids=str)
@pytest.mark.usefixtures("kernels_by_default")
def test_the_demo_runs_on_seeded_weights(
    demo, exact_products, monkeypatch, capsys, tmp_path, flags
):
    (text := tmp_path / "text").write_text("A long text. " * 90)
    line = ["demo", f"--text={text}", "--tokens=3", "--dtype=float32", *flags]
    monkeypatch.setattr(sys, "argv", line)
    before = native.counts()
    demo.main()
    [strategies] = launches_since(before).values()
    printed = capsys.readouterr().out
    assert {"attention", "split_attention"} & set(strategies)
    assert "seeded random weights" in printed
    assert int(re.search(r"Prefill of (\d+)", printed)[1]) > demo.attentions.BLOCK
    differences = " ".join(re.findall(r"largest logit difference(.*)", printed)).split()
    assert len(differences) == (16 if flags else 8)
    assert 0 < max(map(float, differences)) < 1e-5


@pytest.mark.usefixtures("kernels_by_default")
def test_the_demo_decodes_what_it_would_prefill_and_copies_no_cache(demo):
    llama, config = demo.llama, demo.CONFIG._replace(layers=2)
    model = llama.Llama(config, demo.attentions.every_way("float32")["jmo attention"])
    # Larger weights make the logits depend on where each token stands.
    stored = {name: 4 * x for name, x in llama.seeded_checkpoint(config).items()}
    with jax.default_device(jax.devices("cpu")[0]):
        w, prompt = llama.from_checkpoint(config, stored, "float32"), np.int32([range(20)])
        prefill = jax.jit(model.prefill, static_argnums=0)
        _, cache = prefill(4096, w, prompt[:, :-1])
        arguments = w, cache, prompt[:, -1], np.int32(19)
        decode = jax.jit(model.decode, static_argnums=0, donate_argnums=2)
        program = decode.lower(2, *arguments).compile()
        assert program.memory_analysis().temp_size_in_bytes < cache[0][0].nbytes
        np.testing.assert_allclose(program(*arguments)[0], prefill(20, w, prompt)[0], atol=1e-4)


@contextlib.contextmanager
def only_kernels(family, *exceptions):
    """Fails unless a kernel of that family runs, and no other op than the exceptions is left to
    XLA."""
    before = native.counts()
    with mock.patch.object(dispatch, "record", wraps=dispatch.record) as record:
        yield record
    decisions = [call.args[0] for call in record.call_args_list]
    assert decisions
    assert [x.reason for x in decisions if x.custom_call is None and x.op not in exceptions] == []
    [strategies] = launches_since(before).values()
    assert any(family in strategy for strategy in strategies)


@pytest.fixture
def sinkhorn(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    sinkhorn = importlib.import_module("sinkhorn")
    monkeypatch.setattr(sinkhorn, "TIMING_SECONDS", 0)
    return sinkhorn


@pytest.mark.usefixtures("kernels_by_default")
def test_sinkhorn_lands_on_the_target_and_follows_plain_jax(
    sinkhorn, monkeypatch, capsys, tmp_path
):
    picture = tmp_path / "clouds.png"
    monkeypatch.setattr(sys, "argv", ["sinkhorn", "--points=300", f"--output={picture}"])
    with only_kernels("pairwise") as record:
        sinkhorn.main()
    printed = capsys.readouterr().out

    # The distances that the program reports take a kernel too, but not that of logsumexp.
    assert "pairwise_statistics" in {call.args[0].op for call in record.call_args_list}
    divergences = np.float64(re.findall(r"\d+/16 +(\S+)", printed))
    assert (np.diff(divergences) < 0).all()
    assert 0 < divergences[-1] < divergences[0] / 500
    gap, of_fresh_sample = map(float, re.findall(r"(\d\.\d+)\.\n", printed))
    assert gap < of_fresh_sample
    differences = dict(re.findall(r"plain JAX, (\w+).* ms +(\S+)", printed))
    assert differences.keys() == {"blocked", "dense"}
    assert all(float(difference) < 2e-4 for difference in differences.values())
    assert str(picture.resolve()) in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


def run_python_in(text, page):
    """Runs the page's Python blocks in order, as one program."""
    program = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert program
    exec(compile(program, str(page), "exec"), {})


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_manuals_python_runs(page):
    run_python_in(page.read_text(), page)


def each_recipe_in(page):
    recipes = page.read_text().split("\n## ")[1:]
    return pytest.mark.parametrize("recipe", recipes, ids=lambda text: text.splitlines()[0])


@each_recipe_in(RECIPES)
@pytest.mark.usefixtures("kernels_by_default")
def test_a_recipe_runs_by_itself_on_the_kernels(exact_products, recipe):
    before = native.counts()
    run_python_in(recipe, RECIPES)
    assert launches_since(before)


@each_recipe_in(ATTENTION_RECIPES)
@pytest.mark.usefixtures("kernels_by_default")
def test_an_attention_recipe_agrees_with_the_plain_way_on_the_kernels(exact_products, recipe):
    """Each recipe ends with its own comparison."""
    with only_kernels("attention", "score_mod's gradient"):
        run_python_in(recipe, ATTENTION_RECIPES)


@each_recipe_in(PAIRWISE_RECIPES)
@pytest.mark.usefixtures("kernels_by_default")
def test_a_pairwise_recipe_agrees_with_scipy_on_the_kernels(recipe):
    """Each recipe ends with its own comparison."""
    with only_kernels("pairwise"):
        run_python_in(recipe, PAIRWISE_RECIPES)
