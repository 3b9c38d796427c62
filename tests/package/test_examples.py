"""The programs in examples/, and the Python in the manual."""

import re
import runpy
from pathlib import Path

import _jax_metal_ops as native
import numpy as np
import pytest

from jax_metal_ops._src.tools.check import launches_since

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


def test_training_follows_plain_jax():
    pytest.importorskip("flax")
    example = runpy.run_path(str(ROOT / "examples" / "train.py"))
    sizes = dict(steps=25, rows=4, length=33, vocabulary=101)
    plain, _ = example["train"](example["PLAIN"], **sizes)
    before = native.counts()
    ours, _ = example["train"](example["OURS"], **sizes)
    [strategies] = launches_since(before).values()
    assert "fill" in strategies and len(strategies) > 1
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, plain, rtol=2e-3)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_manuals_python_runs(page):
    """A page's blocks run in order, as one program."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("".join(blocks), str(page), "exec"), {})
