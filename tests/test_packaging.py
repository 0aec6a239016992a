"""Installing, and the scripts that set a checkout up."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from urllib.request import Request, urlopen

import pytest
from support import ROOT, ipumae
from support.labelling import CLASSES, rows_of, truth, write_pool


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source, so that building leaves nothing in ours."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "*.egg-info", "tests")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=litter)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_beside_a_users_own_util_package(checkout, tmp_path, source):
    if source == "wheel":  # Built from the sdist.
        call(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", checkout)
        (target,) = tmp_path.glob("dist/*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for words in (("init",), ("add", "."), (*identity, "commit", "-m", "All")):
            call("git", *words, cwd=checkout)
        target = f"git+file://{checkout}"
    site, work = tmp_path / "site", tmp_path / "work"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--target", site)
    call(sys.executable, "-m", "pip", "install", *options, target)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"ipumae", "bin"}
    assert _files(site / "ipumae") == _files(checkout) > {"core/labelling/page/main.js"}

    (work / "util").mkdir(parents=True)
    (work / "util" / "__init__.py").write_text("raise SystemExit('the wrong util')")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(work), str(site)])}
    installed = [site / "bin" / "ipumae"] if source == "wheel" else [sys.executable, "-m", "ipumae"]
    write_pool(work / "photos", 24)
    label = [*installed, "label", "--data_path", "photos", "--weights", "none", "--no_browser"]
    label += ["--classes", *CLASSES]
    with subprocess.Popen(label, cwd=work, env=env, stdout=subprocess.PIPE, text=True) as job:
        try:
            _label_a_batch(next(x for x in job.stdout if x.startswith("http://127.0.0.1:")).strip())
        finally:
            job.kill()
    for command in (
        "fit --data_path labels.csv --unlabelled photos --weights none --time_limit 0.01s",
        "predict --weights runs/fit --data_path photos --output predictions.csv",
        "count --weights runs/fit --data_path photos --labels labels.csv",
    ):
        call(*installed, *command.split(), cwd=work, env=env)
    assert sum(x["label"] == truth(x["path"]) for x in rows_of(work / "predictions.csv")) > 20
    assert sum(int(x["predicted"]) for x in rows_of(work / "runs/count/counts.csv")) == 24
    assert "How good is it?" in (work / "runs/fit/report.html").read_text()


def _files(top):
    paths = [*top.glob("*.py"), *top.glob("*.yml")]
    paths += [x for folder in ("core", "util", "assets") for x in (top / folder).rglob("*")]
    return {x.relative_to(top).as_posix() for x in paths if x.is_file() and x.suffix != ".pyc"}


def _label_a_batch(address):
    def ask(path, body=None):
        headers = {"Content-Type": "application/json"}
        return urlopen(
            Request(address.replace("/?", f"/{path}?"), body, headers), timeout=60
        ).read()

    (script,) = re.findall(r'<script type="module" src="(.+?)"', ask("").decode())
    assert b"import" in ask(script)
    while not (tiles := json.loads(ask("batch"))["tiles"]):
        time.sleep(0.2)
    ask(
        "accept",
        json.dumps({"tiles": [{**x, "label": [truth(x["name"])]} for x in tiles]}).encode(),
    )


@pytest.mark.slow
def test_the_demo(tmp_path):
    assert ipumae("demo", "--epochs", 1, "--output", tmp_path) == 0
    scores = json.loads((tmp_path / "summary.json").read_text())
    assert scores["pretrained_acc1"] > 10 and min(scores["pixels_acc1"], scores["best_acc1"]) > 60
    for name in ("fit/report.html", "reconstructions.png", "pretrain/report.html"):
        assert (tmp_path / name).exists()


@pytest.mark.slow
def test_the_type_check_sees_the_source(checkout, tmp_path):
    for folder in ("core", "util", "benchmarks", "scripts"):  # Checking all would take a minute.
        shutil.rmtree(checkout / folder)
        (checkout / folder).mkdir()
        (checkout / folder / "__init__.py").write_text("")
    (checkout / "util" / "planted.py").write_text("count: int = 'three'\n")
    shutil.copytree(ROOT / ".ci", checkout / ".ci")
    (tmp_path / "env" / "bin").mkdir(parents=True)
    python = tmp_path / "env" / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    done = subprocess.run([checkout / ".ci" / "mypy", tmp_path / "env"], capture_output=True)
    assert b"ipumae/util/planted.py:1: error" in done.stdout


@pytest.fixture
def run(checkout, tmp_path):
    """./run, with a Python whose new environments borrow our packages and only log pip's calls."""
    log, python = tmp_path / "pip.log", tmp_path / "python"
    python.write_text(f"""#!/bin/sh
[ "$2" = venv ] || exec "{sys.executable}" "$@"
"{sys.executable}" -m venv --without-pip --clear "$4"
site=$(echo "$4"/lib/python*/site-packages)
echo "{sysconfig.get_path("purelib")}" > "$site/borrowed.pth"
echo 'import sys; print(*sys.argv[1:], file=open("{log}", "a"))' > "$site/pip.py"
echo 'print("torch==2.0.1")' >> "$site/pip.py"
""")
    python.chmod(0o755)

    def go(**variables):
        log.write_text("")
        env = {**os.environ, "PYTHON": str(python), "POPLAR_SDK_ENABLED": "", **variables}
        assert "usage: ipumae" in call(checkout / "run", "--help", env=env, cwd=tmp_path).stdout
        return log.read_text()

    return go


def test_run_sets_up_once_and_notices_an_outdated_or_broken_environment(run, checkout):
    assert "requirements.txt" in run()
    assert run() == ""
    with open(checkout / "requirements.txt", "a") as requirements:
        requirements.write("six\n")
    assert "requirements.txt" in run()
    (checkout / ".venv" / "bin" / "python").unlink()
    assert "requirements.txt" in run()
    assert run() == ""


def test_run_builds_from_an_enabled_sdks_wheels_and_pins_their_torch(run, checkout, tmp_path):
    (tmp_path / "sdk" / "poplar").mkdir(parents=True)
    wheel = tmp_path / "sdk" / "poptorch-3.4.0-cp38-cp38-linux_x86_64.whl"
    wheel.touch()
    calls = run(POPLAR_SDK_ENABLED=str(tmp_path / "sdk" / "poplar"))
    assert calls.index(str(wheel)) < calls.index("requirements.txt") < calls.index("pinned.txt")
    assert (checkout / ".venv-ipu" / "pinned.txt").read_text() == "torch==2.0.1\n"
    assert not (checkout / ".venv").exists()
