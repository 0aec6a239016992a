"""The rules that hold the source tree together."""

import ast
import re
import subprocess
import sys

import pytest
from support import ROOT

SOURCES = sorted([*ROOT.glob("*.py"), *ROOT.glob("core/**/*.py"), *ROOT.glob("util/**/*.py")])


def imports_of(path):
    """Absolute names, from `ipumae` down, of everything that a file imports."""
    package = ["ipumae", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


def importers(*prefixes):
    return {
        path.relative_to(ROOT).as_posix()
        for path in SOURCES
        if any(f"{name}.".startswith(prefixes) for name in imports_of(path))
    }


def test_imports_run_one_way():
    found = importers("ipumae.core.")
    assert "core/training/loop.py" in found
    assert not {path for path in found if path.startswith("util/")}


def test_only_the_ipu_backend_imports_the_sdk():
    found = importers("poptorch.", "popdist.", "popart.")
    assert found
    assert all(path.startswith("core/backends/ipu/") for path in found)


def test_the_models_and_the_loop_know_no_backend_and_no_task():
    assert not {p for p in importers("ipumae.core.backends.") if p.startswith("core/models/")}
    specific = ("backends.ipu", "backends.native", "tasks.pretrain", "tasks.classify")
    assert "core/training/loop.py" not in importers(*(f"ipumae.core.{name}." for name in specific))


def test_the_product_needs_no_development_tool():
    assert not importers("transformers.", "sklearn.", "scipy.", "pytest.")


def test_every_package_is_listed_for_the_wheel():
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    folders = {".".join(["ipumae", *path.relative_to(ROOT).parts[:-1]]) for path in SOURCES}
    assert set(re.findall(r'"(.*?)"', listed[1])) == folders


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert not [
        (page.name, target) for page, target in links if not (page.parent / target).exists()
    ]
    assert set(pages[1:]) <= {ROOT / target for page, target in links if page == pages[0]}


def test_no_command_imports_torch_to_show_its_help():
    script = """
import sys
from ipumae.__main__ import COMMANDS, main
for name in COMMANDS:
    try:
        main([name, "--help"])
    except SystemExit as exit:
        assert exit.code == 0, name
    assert "torch" not in sys.modules, name
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "usage: ipumae doctor" in done.stdout


@pytest.mark.parametrize("entry", [["pretrain.py"], ["-m", "ipumae", "pretrain"], ["finetune.py"]])
def test_entry_points_pass_on_the_exit_code(entry):
    done = subprocess.run(
        [sys.executable, *entry, "--epoch", "3"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, "Did you mean --epochs?" in done.stderr) == (2, True)
