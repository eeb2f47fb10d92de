"""The docs' examples run, their links lead somewhere, and their benchmarks work."""

import ast
import doctest
import inspect
import math
import re
import shutil
from importlib import import_module

import numpy as np
import pytest

import trntensor
from benchmarks import catalogue, harness, ranks
from benchmarks.harness import MOLECULES, ROOT
from benchmarks.pages import blocks, rewrite
from tests.processes import on_ranks
from trntensor.nki import emulator
from trntensor.nki.ops.transform import driver as transform

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"^(<!-- not run: .+? -->\n)?```python\n(.*?)^```(?:\n\n```output\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    """An `output` block under an example is what it prints, where `...` stands for any text."""
    shutil.copytree(MOLECULES, tmp_path / "examples" / "molecules")
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    # As a file with the page's line numbers, since kernels and captured functions are read from their source.
    lines, shown = [""] * len(text.splitlines()), []
    for match in EXAMPLE.finditer(text):
        compile(match[2], page.name, "exec")
        if not match[1]:
            first = text.count("\n", 0, match.start(2))
            lines[first : first + match[2].count("\n") + 1] = *match[2].splitlines(), r"print(end='\f')"
            shown.append(match[3])
    script = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
    script.write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    with trntensor.use_backend("auto"):
        import_module(script.stem)
    assert text.count("```output") == sum(want is not None for want in shown)
    for want, printed in zip(shown, capsys.readouterr().out.split("\f")[:-1], strict=True):
        if want is not None:
            assert doctest.OutputChecker().check_output(want, printed, doctest.ELLIPSIS), printed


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


def test_signatures_name_every_keyword_with_its_default():
    """A signature is a call in backticks that has a bare `*`. One with `...` is short on purpose."""
    shown = [
        (page.name, name, parameters)
        for page in PAGES
        for name, parameters in re.findall(
            r"`(?:[\w.]+\.)?(\w+)\(([^`]*?\*, [^`]*?)\)[^`)]*`", page.read_text()
        )
        if "..." not in parameters
    ]
    assert len(shown) > 10
    homes = trntensor, trntensor.pyscf, emulator, transform
    for page, name, parameters in shown:
        listed = ast.parse(f"def f({parameters}): pass").body[0].args
        function = next(getattr(home, name) for home in homes if hasattr(home, name))
        real = inspect.signature(function).parameters.values()
        keywords = zip(listed.kwonlyargs, listed.kw_defaults, strict=True)
        documented = {keyword.arg: ast.literal_eval(default) for keyword, default in keywords}
        wanted = {each.name: each.default for each in real if each.kind == each.KEYWORD_ONLY}
        assert documented == wanted, (page, name)


@pytest.fixture
def run_tiny(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "plot_folder", tmp_path)
    monkeypatch.setattr(harness, "settle", lambda: None)
    return lambda benchmark: import_module(f"benchmarks.{benchmark}").run(True)


def test_each_benchmark_has_a_block_in_the_docs():
    assert sorted(blocks()) == sorted(catalogue.ALL)


def test_the_ranks_benchmark_agrees_with_one_rank(tmp_path):
    assert on_ranks(ranks.best_seconds, 2, tmp_path, True) == [0, 0]


# torchrun starts three interpreters. The test above runs that benchmark's work without it.
@pytest.mark.parametrize(
    "benchmark", [pytest.param(each, marks=[pytest.mark.slow] * (each == "ranks")) for each in catalogue.ALL]
)
def test_benchmarks_give_whole_tables_of_finite_figures(benchmark, run_tiny, tmp_path):
    text = run_tiny(benchmark)
    tables = [part.splitlines() for part in text.split("\n\n") if part.startswith("|")]
    assert tables
    for lines in tables:
        header, rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        assert rule == ["---"] * len(header) and rows
        for row in rows:
            assert len(row) == len(header) and any(cell[:1].isdigit() for cell in row[1:]), row
    assert not re.search(r"\b(nan|inf|None)\b", text)
    assert re.findall(r"plots/(\w+\.png)", text) == [path.name for path in tmp_path.iterdir()]
    assert benchmark not in catalogue.MODELLED or text.startswith("Modelled")


@pytest.mark.parametrize(
    ("benchmark", "function"),
    [
        ("tccg", "trntensor.einsum"),
        ("tccg", "torch.einsum"),
        ("ccsd", "trntensor.einsum"),
        ("ccsd", "pyscf.lib.einsum"),
        ("overhead", "torch.einsum"),
        ("dfmp2", "trntensor.mp2_energy"),
        ("dfmp2", "trntensor.ao_to_mo_transform"),
        ("capture", "torch.einsum"),
        ("slicing", "trntensor.einsum"),
    ],
)
def test_a_wrong_result_stops_a_benchmark(benchmark, function, run_tiny, monkeypatch):
    module, _, attribute = function.rpartition(".")
    right = getattr(import_module(module), attribute)
    monkeypatch.setattr(function, lambda *args, **options: 1.001 * right(*args, **options))
    with pytest.raises(AssertionError, match="off by"):
        run_tiny(benchmark)


@pytest.mark.parametrize("wrong", [[1, math.nan], [1, math.inf], [1, 1.9], [[1, 2]]])
def test_the_benchmarks_check_refuses(wrong):
    harness.check("right", np.array([1, 2 + 1e-12]), [1, 2])
    with pytest.raises(AssertionError):
        harness.check("wrong", wrong, [1, 2])


def test_a_benchmark_rewrites_only_its_own_block(tmp_path):
    text = "a\n<!-- begin x_y -->\nkept\n<!-- end x_y -->\nb\n<!-- begin x -->\nold\n<!-- end x -->\nc\n"
    (page := tmp_path / "page.md").write_text(text)
    rewrite(page, "x", "new\n")
    with pytest.raises(ValueError, match="markers"):
        rewrite(page, "absent", "new")
    assert page.read_text() == text.replace("old", "new")
