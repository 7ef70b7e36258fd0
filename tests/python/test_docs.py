"""The examples in the docs run as they are written, and the links lead somewhere."""

import re

import pytest

from support import ROOT

DOCS = sorted(ROOT.glob("docs/*.md"))
# That page quotes parts of the package's source, which are not programs.
WITH_EXAMPLES = [
    page
    for page in DOCS
    if "```python\n" in page.read_text("utf-8") and page.name != "adding-an-operation.md"
]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """Each link within the checkout, as a path and an anchor."""
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page):
    if page.name == "training.md":
        pytest.importorskip("flax")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert names["out"].isfinite().all()
    assert names["out"].any()


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in DOCS} <= {path for path, _ in links(ROOT / "README.md")}
