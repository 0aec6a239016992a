"""The rules that hold the source tree together."""

import ast
import re
import subprocess
import sys

import pytest
from support import ROOT

SOURCES = sorted([*ROOT.glob("*.py"), *ROOT.glob("core/**/*.py"), *ROOT.glob("util/**/*.py")])
LAYERS = """
    core.commands core.labelling core.fit core.counting core.doctor core.training core.inference
    core.objectives core.features core.evaluation
    core.backends core.weights core.label_kinds core.models core.planning
    util.tracking util.report util.data util.config util.process util.io util.errors
""".split()  # noqa: SIM905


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


def module_of(path):
    return ".".join(["ipumae", *path.relative_to(ROOT).with_suffix("").parts]).replace(
        ".__init__", ""
    )


def import_graph():
    """Each module, and those of ours that it imports from: lazily and for types too."""
    paths = {module_of(path): path for path in SOURCES if path.name != "ipumae.py"}
    nearest = lambda name: name if name in paths or not name else nearest(name.rpartition(".")[0])  # noqa: E731
    return {name: {nearest(x) for x in imports_of(path)} - {""} for name, path in paths.items()}


def test_each_folder_imports_only_those_below_it():
    def level(module):
        inner = f"{module[len('ipumae.') :]}."
        found = [n for n, layer in enumerate(LAYERS) if inner.startswith(f"{layer}.")]
        assert found or inner.count(".") == 1, f"{module} is in no layer"
        return found[0] if found else -1

    graph = import_graph()
    assert "ipumae.core.training.state" in graph["ipumae.core.training.loop"]
    assert [(a, b) for a in graph for b in graph[a] if level(b) < level(a)] == []


def test_there_are_no_import_circles():
    graph = import_graph()
    while leaves := [name for name, used in graph.items() if not used & graph.keys()]:
        graph = {name: used for name, used in graph.items() if name not in leaves}
    assert graph == {}


def test_only_the_ipu_backend_imports_the_sdk():
    found = importers("poptorch.", "popdist.", "popart.")
    assert found
    assert all(path.startswith("core/backends/ipu/") for path in found)


def words_of(path):
    """Every name, attribute and one-word string of a file's code, in lower case."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for key in ("id", "attr", "name", "module", "arg", "value"):
            word = getattr(node, key, None)
            if isinstance(word, str) and " " not in word:
                yield from word.lower().split(".")


def naming(words, *patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert all(any(ROOT.glob(pattern)) for pattern in patterns)
    return {(path.name, word) for path in paths for word in words & set(words_of(path))}


def test_the_run_the_collater_and_the_stage_plan_name_no_objective():
    from ipumae.core.objectives import OBJECTIVES

    words = {"mae", "classifier", "has_decoder", "order", "target", "allowed", "drop_path"}
    words |= {x.__name__.lower() for x in OBJECTIVES} | {
        x.__module__.split(".")[-1] for x in OBJECTIVES
    }
    assert naming(words, "core/objectives/classification.py")
    run = [
        f"core/training/{name}.py" for name in ("assembly", "state", "loop", "saving", "monitor")
    ]
    others = (
        "util/data/batches/collate.py",
        "util/data/batches/mixup.py",
        "core/planning/stages.py",
    )
    assert naming(words, *run, *others, "core/backends/*/trainer.py") == set()
    assert naming({"kind", "ipu", "native"}, *run) == set()


def test_the_vits_geometry_and_the_zen_kernels_are_confined():
    geometry = {"patch_size", "embed_dim", "num_heads", "mlp_ratio", "grid", "patches"}
    general = ("core/training/*.py", "core/objectives/objective.py", "core/backends/*.py")
    general += ("core/backends/ipu/*.py", "core/planning/stages.py", "util/data/batches/collate.py")
    assert naming(geometry, "core/models/vit/*.py")
    assert naming(geometry, *general) == set()
    users = importers("ipumae.core.backends.native.zen.")
    assert users and all(path.startswith("core/backends/native/") for path in users)


def test_the_product_needs_no_development_tool():
    assert not importers("transformers.", "pytest.")


def test_every_package_is_listed_for_the_wheel():
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    folders = {".".join(["ipumae", *path.relative_to(ROOT).parts[:-1]]) for path in SOURCES}
    assert set(re.findall(r'"(.*?)"', listed[1])) == folders


def test_links_in_the_docs_lead_somewhere():
    def prose(page):
        return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)

    def anchors(page):
        """As GitHub makes them from the headings."""
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}

    readme, manual = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
    links = [
        (page, page.parent / (name or page.name), anchor)
        for page in (readme, ROOT / "CHANGELOG.md", *manual)
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page))
    ]
    assert not [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert set(manual) <= {target for page, target, _ in links if page == readme}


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
