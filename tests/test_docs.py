"""A page's Python blocks run in order, in one namespace.

A `text` block straight after a Python block is what that one prints last, after any progress bars.
In it, `...` stands for any text.
"""

import ast
import doctest
import re
import subprocess
import sys
import types

import pytest

from .helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
EXAMPLES = {page: EXAMPLE.findall(page.read_text("utf-8")) for page in PAGES}
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=name_of)
def test_the_code_runs_and_prints_what_the_page_shows(page, monkeypatch, capsys):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for number, (code, shown) in enumerate(EXAMPLES[page], start=1):
        where = f"{name_of(page)}, block {number}"
        exec(compile(code, where, "exec"), vars(module))
        printed = capsys.readouterr().out
        if shown:
            matches = doctest.OutputChecker().check_output("..." + shown, printed, LOOSELY)
            assert matches, f"{where} printed:\n{printed}"


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=name_of)
def test_whatever_a_page_defines_is_used(page):
    tree = ast.parse("\n".join(code for code, _ in EXAMPLES[page]))
    defined = {node.name for node in tree.body if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
    assert defined - {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} == set()


def test_the_script_makes_every_picture(tmp_path):
    script = ROOT / "docs" / "make_images.py"
    subprocess.run([sys.executable, script, tmp_path / "images"], check=True, timeout=120)
    made, kept = (
        {file.name for file in (f / "images").iterdir()} for f in (tmp_path, script.parent)
    )
    assert made == kept


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"(?<![\w.])\[[^]]+\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
