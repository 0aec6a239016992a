"""The commands of the README and the guide, on fewer images and with flags that shorten them."""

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
#: test_packaging.py runs the demo, from an installed copy.
ELSEWHERE = ("demo", "test")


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


@pytest.mark.slow
def test_the_guide_and_the_readme(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_MOST_TRIAL_UPDATES", 2)
    *anywhere, on_a_pod = blocks("docs/guide.md")
    assert sum(map(run_block, anywhere)) == 10
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 21
    assert len(list((tmp_path / "heatmaps").rglob("*.png"))) == 20
    assert summary(tmp_path / "runs/fit2")["labels"] == 40
    assert sum(map(run_block, blocks("README.md"))) == 3
    request.getfixturevalue("poptorch")
    assert run_block(on_a_pod) == 3
    assert summary(tmp_path / "runs/pod")["device"] == "ipu"
