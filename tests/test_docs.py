"""The manual's `python` blocks run. Those marked `py` need a cluster or a file, and are left out."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("saved_models/*/README.md")),
]
BLOCKS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(BLOCKS[name], namespace)
    assert namespace["ko"].__name__ == "keras_ocrnn"


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "name",
    [
        "",
        ".export",
        ".diagnostics",
        ".hope",
        ".applications.cracks",
        ".applications.sleep",
        ".applications.voice",
        None,
    ],
)
def test_the_reference_has_every_public_name(name):
    module = importlib.import_module("spektral_ext" if name is None else f"keras_ocrnn{name}")
    assert set(module.__all__) <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
