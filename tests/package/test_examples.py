"""The programs in examples/ and the Python blocks in the manual all run."""

import importlib
import re
import runpy
import sys

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

from tests.backends import launches_since
from tests.commands import ROOT

RECIPES = ROOT / "docs/recipes.md"
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text() and page != RECIPES
]


@pytest.mark.usefixtures("kernels_by_default")
def test_training_follows_plain_jax():
    example = runpy.run_path(str(ROOT / "examples" / "train.py"))
    sizes = dict(steps=25, rows=4, length=33, vocabulary=101)
    # Two ways of rounding to TF32 would drift apart.
    with jax.default_matmul_precision("highest"):
        plain, _ = example["train"](example["PLAIN"], **sizes)
        before = native.counts()
        ours, _ = example["train"](example["OURS"], **sizes)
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
def test_the_demo_runs_on_seeded_weights(demo, monkeypatch, capsys, tmp_path, flags):
    (text := tmp_path / "text").write_text("A long text. " * 90)
    line = ["demo", f"--text={text}", "--tokens=3", "--dtype=float32", *flags]
    monkeypatch.setattr(sys, "argv", line)
    before = native.counts()
    with jax.default_matmul_precision("highest"):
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


def run_python_in(text, page):
    """Runs the page's Python blocks in order, as one program."""
    program = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert program
    exec(compile(program, str(page), "exec"), {})


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_manuals_python_runs(page):
    run_python_in(page.read_text(), page)


@pytest.mark.parametrize(
    "recipe", RECIPES.read_text().split("\n## ")[1:], ids=lambda text: text.splitlines()[0]
)
@pytest.mark.usefixtures("kernels_by_default")
def test_a_recipe_runs_by_itself_on_the_kernels(recipe):
    for library in re.findall(r"(?:import|from|,) (equinox|flax|optax)\b", recipe):
        pytest.importorskip(library)
    before = native.counts()
    with jax.default_matmul_precision("highest"):
        run_python_in(recipe, RECIPES)
    assert launches_since(before)
