"""torch.compile on the CPU, and warming its cache."""

import shutil

import pytest
import torch
from support import ipumae, tiny, train
from support.agreement import assert_close
from support.processes import Job, commands

FLAGS = ("--depth", 1, "--num_workers", 0, "--nb_classes", 4)
CAN_COMPILE = torch.__version__ >= "2.5"


def _counting_cache_hits(argv):
    from torch._dynamo.utils import counters

    code, counts = commands(argv), counters["inductor"]
    print(f"hit={counts['fxgraph_cache_hit'] > 0} misses={counts['fxgraph_cache_miss']}")
    return code


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE or not shutil.which("g++"), reason="needs torch 2.5 and g++")
def test_compile_only_warms_the_cache_of_a_run_that_agrees_with_eager(data, tmp_path):
    flags = (*FLAGS, "--cache_dir", tmp_path / "cache")
    warming = tiny("finetune", tmp_path / "no-data", tmp_path / "run", *flags, "--compile_only")
    assert f"Cache: {tmp_path / 'cache'}" in Job(1, commands, warming).succeed().text
    assert list((tmp_path / "cache").rglob("*.so")) and not (tmp_path / "run").exists()

    real = tiny("finetune", data, tmp_path / "run", *flags, "--compile")
    assert "hit=True misses=0" in Job(1, _counting_cache_hits, real).succeed().text
    assert_close(tmp_path / "run", train("finetune", data, tmp_path / "eager", *FLAGS))


@pytest.mark.skipif(CAN_COMPILE, reason="this torch can compile")
@pytest.mark.parametrize("flag", ["--compile", "--compile_only"])
def test_the_old_stack_refuses_to_compile(flag, data, tmp_path, capsys):
    assert ipumae(*tiny("finetune", data, tmp_path, flag)) == 2
    assert f"{flag} needs torch 2.5" in capsys.readouterr().err
