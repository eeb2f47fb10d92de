"""The docs' examples run, their links lead somewhere, and their benchmarks work."""

import re
import shutil
from importlib import import_module

import pytest

import trntensor
from benchmarks.__main__ import blocks
from benchmarks.harness import MOLECULES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: .+? -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(MOLECULES, tmp_path / "examples" / "molecules")
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    # As a file with the page's line numbers, since kernels and captured functions are read from their source.
    lines = [""] * len(text.splitlines())
    for match in EXAMPLE.finditer(text):
        compile(match[2], page.name, "exec")
        if not match[1]:
            first = text.count("\n", 0, match.start(2))
            lines[first : first + match[2].count("\n")] = match[2].splitlines()
    script = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
    script.write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    with trntensor.use_backend("auto"):
        import_module(script.stem)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in trntensor.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("benchmark", blocks())
def test_benchmarks_run(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.PLOTS", tmp_path)
    monkeypatch.setattr("benchmarks.harness._SETTLE_SECONDS", 0)
    assert "| --- |" in import_module(f"benchmarks.{benchmark}").run(True)
