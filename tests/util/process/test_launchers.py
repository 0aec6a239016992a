"""How a process learns its place in a job, and the real launchers."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, events, ipumae, summary
from support.agreement import TASKS, assert_close, twenty
from support.processes import PATIENCE_S, SEARCH_PATH, commands, free_port, living, wait_until

from ipumae.util.errors import Failure
from ipumae.util.io.run_folder import checkpoint_path, checkpoints_in
from ipumae.util.process.launch import Launch
from ipumae.util.process.rendezvous import fresh_store

BATCH_SHELL = {"SLURM_JOB_NODELIST": "a", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = {**BATCH_SHELL, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
SRUN.update(SLURM_PROCID="3", SLURM_LOCALID="1")
BIG_SRUN = {**SRUN, "SLURM_STEP_NUM_TASKS": "28", "SLURM_STEP_TASKS_PER_NODE": "8(x3),4"}
TORCHRUN = {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "2"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Launch()),
        (BATCH_SHELL, Launch()),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, Launch(3, 4, 1, 2)),
        ({**BIG_SRUN, "SLURM_NODEID": "2"}, Launch(3, 28, 1, 8)),
        ({**BIG_SRUN, "SLURM_NODEID": "3"}, Launch(3, 28, 1, 4)),
        ({**SRUN, **TORCHRUN, "LOCAL_WORLD_SIZE": "8"}, Launch(9, 16, 2, 8)),
        (TORCHRUN, Launch(9, 16, 2, 3)),
        ({**SRUN, **MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, Launch(5, 6, 1, 3)),
        ({"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, Launch(1, 4, 0, 2)),
        ({"RANK": "captain", "WORLD_SIZE": "2"}, Launch()),
    ],
)
def test_the_innermost_launcher_counts(variables, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        found = Launch.detect()
    assert found == expected


def test_ranks_are_not_misled_by_what_a_failed_meeting_left(tmp_path):
    for rank in (0, 2):
        with pytest.raises(Failure, match="did not all appear"):
            fresh_store(tmp_path, Launch(rank, 3), 0.1)
    stale = "".join(path.read_text() for path in tmp_path.iterdir())
    with ThreadPoolExecutor(3) as threads:
        stores = set(
            threads.map(lambda rank: fresh_store(tmp_path, Launch(rank, 3), 60), (2, 1, 0))
        )
    assert len(stores) == 1 and stale and stores.pop().name[-32:] not in stale
    assert not list(tmp_path.iterdir())


def _forwards_warnings():
    from torch.distributed.run import get_args_parser

    return "--shutdown-timeout" in get_args_parser().format_help()


def _torchrun():
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    if _forwards_warnings():
        address += ["--signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGUSR1"]
        address += ["--shutdown-timeout", "240"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", *address]


def _mpirun():
    if not shutil.which("mpirun") or b"Open MPI" not in subprocess.check_output(["mpirun", "-V"]):
        pytest.skip("Open MPI's mpirun is not installed")
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"
    options += " --mca odls_base_sigkill_timeout 3"
    return ["mpirun", "-np", "2", *options.split(), sys.executable]


def _descendants(pid):
    children = [child for child, (parent, _) in living().items() if parent == pid]
    return children + [x for child in children for x in _descendants(child)]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [_torchrun, _mpirun])
def test_a_real_launcher_agrees_with_one_process_and_stops_on_a_signal(launcher, data, tmp_path):
    endless = twenty("pretrain", data, tmp_path / "endless", "--epochs", 10_000, "--batch_size", 8)
    argvs = [twenty(task, data, tmp_path / task, "--batch_size", 8) for task in TASKS]
    argvs.append([*endless, "--num_workers", "1"])
    driver = tmp_path / "driver.py"
    driver.write_text(
        "import json, sys\nfrom support.processes import commands\n"
        "if __name__ == '__main__':\n    sys.exit(commands(*json.loads(sys.argv[1])))\n"
    )
    metrics, transcript = tmp_path / "endless" / "metrics.jsonl", tmp_path / "said.txt"
    with transcript.open("w") as said:
        process = subprocess.Popen(
            [*launcher(), str(driver), json.dumps(argvs)],
            env={**os.environ, "PYTHONPATH": SEARCH_PATH},
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
    family = []
    try:
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()))
        assert process.poll() is None, transcript.read_text()
        family = _descendants(process.pid)
        assert len(family) >= 4  # Two ranks, with a worker each.
        is_warned = launcher is _torchrun and _forwards_warnings()
        os.killpg(process.pid, signal.SIGUSR1 if is_warned else signal.SIGTERM)
        process.wait(PATIENCE_S)
        wait_until(lambda: not living().keys() & family, seconds=10)
    finally:
        for pid in living().keys() & {*family, *_descendants(process.pid), process.pid}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    run = tmp_path / "endless"
    assert summary(run)["status"] == "interrupted", transcript.read_text()
    step = summary(run)["steps"]
    assert checkpoints_in(run)[-1] == checkpoint_path(run, step)
    assert ipumae(*endless, "--max_steps", step + 2) == 0
    assert [record["step"] for record in events(run)] == list(range(1, step + 3))
    for task in TASKS:
        assert commands(twenty(task, data, tmp_path / "alone" / task)) == 0
        assert_close(tmp_path / task, tmp_path / "alone" / task)


@pytest.mark.parametrize(
    ("srun", "code", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 3", 3, False),
        ("exit 143", 0, True),
        pytest.param("kill -TERM $PPID; exit 143", 143, False, id="cancelled"),
    ],
)
def test_the_slurm_script_requeues_only_after_a_warning(srun, code, requeued, tmp_path):
    stand_ins = {
        "srun": f'printf "%s\\n" "$MASTER_ADDR:$MASTER_PORT" "$@" > {tmp_path}/started; {srun}',
        "scontrol": f'[ $1 = show ] && printf "n1\\nn2\\n" || echo "$@" > {tmp_path}/asked',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "n[1-2]"}
    script = ["bash", ROOT / "scripts" / "slurm.sbatch", "pretrain", "--output", "my run"]
    assert subprocess.run(script, env=env, timeout=60).returncode == code
    started = (tmp_path / "started").read_text().splitlines()
    assert started[0] == "n1:20042"
    assert started[2:] == ["-m", "ipumae", "pretrain", "--output", "my run"]
    asked = tmp_path / "asked"
    assert (asked.read_text() if asked.exists() else None) == ("requeue 42\n" if requeued else None)
