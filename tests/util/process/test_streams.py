"""Closed streams, and text that could pass for ours."""

import logging
import os
import subprocess
import sys

import pytest
from support import ROOT

from ipumae.util.errors import UserError
from ipumae.util.process.exits import exit_code_of
from ipumae.util.tracking.log import console, logging_to

SCRIPT = """
import sys
from ipumae.util.process.exits import exit_code_of

def command():
    with open(sys.argv[1], "w") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.isatty()
            print("x" * 100_000, file=stream)
            print("and a line that stays in the buffer", file=stream)
        file.write("whole")
    return 7

sys.exit(exit_code_of(command))
"""
NAME = "a\nerror: forged\r\x1b[2J\u202e.png"
ESCAPED = r"a\nerror: forged\r\x1b[2J\u202e.png"


@pytest.mark.parametrize("closing", ["", ">&-", "<&- >&- 2>&-", "2>&1"])
def test_a_closed_stream_changes_nothing(closing, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [
        "sh",
        "-c",
        f'exec "$@" {closing}',
        "-",
        sys.executable,
        "-c",
        SCRIPT,
        tmp_path / "x",
    ]
    done = subprocess.run(command, cwd=ROOT, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, (tmp_path / "x").read_text()) == (7, "whole")
    assert "Error" not in done.stderr


def test_a_files_name_stays_text(tmp_path, capsys):
    def command():
        with console(), logging_to(tmp_path / "log.txt"):
            log.info(f"two\nlines {NAME}")
            log.warning(NAME)
            raise UserError(NAME)

    log = logging.getLogger("ipumae")
    log.setLevel(logging.WARNING)
    before = (log.level, list(log.handlers), log.propagate)
    assert exit_code_of(command) == 2
    assert (log.level, log.handlers, log.propagate) == before
    log.setLevel(logging.NOTSET)
    assert tuple(capsys.readouterr()) == (
        f"two\nlines {ESCAPED}\n",
        f"warning: {ESCAPED}\nerror: {ESCAPED}\n",
    )
    assert (tmp_path / "log.txt").read_text().count(ESCAPED) == 3
