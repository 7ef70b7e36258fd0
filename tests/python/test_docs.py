"""The examples in the docs run as they are written."""

import re

import pytest

from support import ROOT


@pytest.mark.parametrize("page", ["python.md", "models.md", "tensors.md", "training.md"])
def test_the_examples_run(page):
    if page == "training.md":
        pytest.importorskip("flax")
    text = (ROOT / "docs" / page).read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["out"].isfinite().all()
    assert names["out"].any()
