"""Runs of a model so small that one takes a tenth of a second."""

import shlex

import pytest
import yaml

from ipumae.util.tracking.recorder import FolderRecorder
from support import ipumae, tiny

SMALL = shlex.split("--input_size 16 --patch_size 4 --embed_dim 16 --depth 2 --num_heads 2")
SMALL_DECODER = shlex.split("--decoder_embed_dim 8 --decoder_depth 1 --decoder_num_heads 2")


def small_argv(task, data, output, flags=""):
    decoder = SMALL_DECODER if task == "pretrain" else ()
    return tiny(task, data, output, *SMALL, *decoder, *shlex.split(flags))


def small(task, data, output, flags=""):
    assert ipumae(*small_argv(task, data, output, flags)) == 0
    return output


def config_of(run):
    return yaml.safe_load((run / "config.yml").read_text())


def refusal(capsys, *argv):
    """The message of a command that must exit 2."""
    capsys.readouterr()
    code = ipumae(*argv)
    message = capsys.readouterr().err
    assert code == 2, message
    assert "Traceback" not in message
    return message


@pytest.fixture(scope="module", autouse=True)
def without_reports():
    """Import this to skip report.html, which costs more than these runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FolderRecorder, "report", lambda self: None)
        yield
