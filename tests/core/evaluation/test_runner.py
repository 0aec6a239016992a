"""The runner's overlap on a GPU, played on the CPU, and the feature store on several ranks."""

import dataclasses
import os

import numpy as np
import pytest
from support import write_images
from support.processes import Job
from support.weights import small

from ipumae.core.backends.inference import inference_backend
from ipumae.core.evaluation.runner import Rows, Runner
from ipumae.core.features.extraction import Extractor
from ipumae.core.models import build
from ipumae.util.config.inference import Running
from ipumae.util.data.images.reader import Reader
from ipumae.util.data.opening import open_images
from ipumae.util.process.launch import Launch
from ipumae.util.process.ranks import Ranks, joined


def runner_and_tensors(ranks):
    weights = small("classifier")
    backend = inference_backend(Running(device="cpu", batch_size=3).request(), weights.spec, ranks)
    program = build(weights.spec).features()
    return Runner(backend, program, Reader(weights.spec.preprocessing)), weights.tensors


@pytest.fixture
def folder(tmp_path):
    folder = write_images(tmp_path / "data", {"a": 11}, (16, 16))
    (folder / "a" / "004.png").write_text("broken")
    return str(folder)


def test_a_gpu_begins_the_next_batch_before_it_is_waited_for(folder, monkeypatch):
    (runner, tensors), samples, events = runner_and_tensors(Ranks()), open_images(folder), []
    plain = runner.gather(samples, tensors)
    start = runner.evaluator.start
    plan = runner.backend.plan

    def noted(batch):
        wait, first = start(batch), int(batch["sample"][0])
        events.append(f"start {first}")
        batch["sample"][:] = 0  # As the loader's reuse of its memory would.
        return lambda: events.append(f"wait {first}") or wait()

    monkeypatch.setattr(runner.evaluator, "start", noted)
    runner.backend.plan = dataclasses.replace(plan, request=plan.request.changed(device="cuda"))
    overlapped = Rows.joined(list(runner.stream(samples, tensors)))
    assert events[:5] == ["start 0", "start 3", "wait 0", "start 6", "wait 3"]
    assert overlapped.indices.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert np.array_equal(overlapped.outputs, plain.outputs)


def stored_twice(folder, scratch):
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    with joined(Launch.detect(), scratch, 60) as ranks:
        (runner, tensors), samples = runner_and_tensors(ranks), open_images(folder)
        extractor = Extractor(runner.backend, small("classifier").spec, tensors, runner.reader)
        extractor.on_all_ranks(samples.subset([7, 2]))
        rows = extractor.on_all_ranks(samples)
        extractor.runner.evaluator = None  # All that can be read is stored now.
        again = extractor.on_all_ranks(samples.subset(rows.indices))
        assert np.array_equal(again.outputs, rows.outputs)
        np.savez(scratch / f"{ranks.rank}.npz", **vars(rows))
    return 0


@pytest.mark.slow
def test_every_rank_gets_the_features_of_one_process(folder, tmp_path):
    Job(2, stored_twice, folder, tmp_path).succeed()
    runner, tensors = runner_and_tensors(Ranks())
    alone = runner.gather(open_images(folder), tensors)
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as rows:
            assert rows["indices"].tolist() == alone.indices.tolist()
            assert rows["unreadable"].tolist() == alone.unreadable
            np.testing.assert_allclose(rows["outputs"], alone.outputs, rtol=1e-3, atol=1e-4)
