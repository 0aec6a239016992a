"""The commands of the README and the manual, on fewer images and with flags that shorten them.

Blocks marked `sh` are run. Those marked `bash` need a download, hardware or the reader's own data.
"""

import re
import shlex
import subprocess

import pytest
from support import ROOT, ipumae, summary
from support.ipu import poptorch  # noqa: F401

from ipumae.core.training import timing

SMALL = "--embed_dim 32 --depth 2 --num_heads 2"
BRIEF = {
    "fit": "--weights none --epochs 1 --time_limit 0.01s",
    "pretrain": f"--epochs 1 --max_steps 2 {SMALL} --decoder_embed_dim 16",
    "finetune": "--epochs 1 --max_steps 2",
    "compare": "--epochs 1 --epoch_fraction 0.1",
}
#: test_packaging.py runs the demo, from an installed copy, and `label` serves until it is stopped.
ELSEWHERE = ("demo", "test", "label")


def blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```sh\n(.*?)^```", text, re.S | re.M)


def run_block(block):
    """Returns the number of our commands in it."""
    if script := re.fullmatch(r"python - <<'PYTHON'\n(.*)PYTHON\n", block, re.S):
        exec(script[1].replace(":600]", ":70]").replace(":300]", ":40]"), {})
        return 0
    count = 0
    for line in block.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program not in ("ipumae", "./run"):
            subprocess.run([program, *words], check=True)
        elif words[0] not in ELSEWHERE:
            assert ipumae(*words, *BRIEF.get(words[0], "").split()) == 0, line
            count += 1
    return count


def run_page(page):
    return sum(map(run_block, blocks(page)))


@pytest.mark.slow
def test_the_manual_and_the_readme(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_MOST_TRIAL_UPDATES", 2)
    fit, sample_data = blocks("docs/fit.md")
    run_block(sample_data)
    assert run_block(fit) == 1
    assert run_page("docs/label.md") == 2
    assert summary(tmp_path / "runs/fit2")["labels"] == 40
    assert run_page("docs/data.md") == 1
    assert run_page("docs/training.md") == 4

    classes = [x["name"] for x in summary(tmp_path / "runs/fit")["classes"]]
    rows = (f"new/{n:03d}.png,{name}\n" for n, name in enumerate(classes))
    (tmp_path / "more_labels.csv").write_text("".join(["path,label\n", *rows]))
    assert run_page("docs/predict.md") == 3
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 21
    assert len(list((tmp_path / "heatmaps").rglob("*.png"))) == 20
    assert (tmp_path / "runs/scores/report.html").exists()

    assert run_page("README.md") >= 2
    request.getfixturevalue("poptorch")
    assert run_page("docs/ipu.md") == 3
    assert summary(tmp_path / "runs/pod")["device"] == "ipu"
