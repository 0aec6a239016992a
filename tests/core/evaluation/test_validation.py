"""What a validation set may choose, what its scores say of themselves, and their memory."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import metrics
from support import events, ipumae, summary, tensors, write_images
from support.processes import Job, commands
from support.small_runs import small, small_argv, without_reports  # noqa: F401
from support.weights import small as small_weights

from ipumae.core.evaluation import classifier_validation, scorer
from ipumae.core.evaluation.scores import linear_batches, score, score_batches
from ipumae.core.label_kinds import scoring
from ipumae.core.label_kinds.scoring import Task
from ipumae.core.weights import save_weights
from ipumae.util.report import write_report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def page(run):
    write_report([run], run / "report.html")
    return (run / "report.html").read_text()


@pytest.fixture
def images(data, tmp_path):
    return shutil.copytree(data, tmp_path / "images")


@pytest.fixture
def script(images, monkeypatch):
    """By step, the validation files that are away. Accuracy is given to each step's weights."""
    monkeypatch.setattr(classifier_validation, "LEAST_TO_CHOOSE", 1)
    kind = classifier_validation.ClassifierValidation
    evaluate, call, away, accuracy, known = kind.evaluate, scorer.Scorer.__call__, {}, {}, {}

    def with_files_away(self, step, weights, interim):
        known[weights[""]["head.weight"].sum().item()] = accuracy[step]
        paths = [path for pattern in away.get(step, ()) for path in images.glob(f"val/{pattern}")]
        kept = {path: path.read_bytes() for path in paths}
        for path in paths:
            path.write_bytes(b"")
        evaluate(self, step, weights, interim)
        for path, content in kept.items():
            path.write_bytes(content)

    def scripted(self, samples, weights):
        scored = call(self, samples, weights)
        lucky = 100 * (scored.summary["n"] < 10)
        scored.summary["acc1"] = lucky or known[weights["head.weight"].sum().item()]
        return scored

    monkeypatch.setattr(kind, "evaluate", with_files_away)
    monkeypatch.setattr(scorer.Scorer, "__call__", scripted)
    return away, accuracy


MOST, ONE = ["[bcd]*/*"], ["ant/000.png"]


@pytest.mark.parametrize(
    ("missing", "accuracies", "best"),
    [
        ({8: MOST}, (40, 10, 50, 30), (12, 13)),
        ({4: MOST}, (10, 50, 20, 30), (8, 13)),
        ({12: MOST, 16: MOST}, (10, 50, 60, 70), (8, 13)),
        ({16: ONE}, (10, 50, 20, 90), (8, 13)),
        ({8: ONE, 12: ONE, 16: ONE}, (40, 50, 60, 30), (12, 12)),
    ],
)
def test_only_scores_on_the_same_images_are_compared(
    images, tmp_path, script, missing, accuracies, best
):
    script[0].update(missing)
    script[1].update(zip((4, 8, 12, 16), accuracies))
    for stop in ("--max_steps 8", ""):
        run = small("finetune", images, tmp_path / "run", f"--epochs 4 {stop}")
    result = summary(run)
    assert (result["best"]["step"], result["best"]["n"]) == best
    assert [(x["steps"], x["n"] + x["unreadable"]) for x in result["missing"]] == [([*missing], 13)]
    assert result["missing"][0]["files"][0].partition(":")[0] in page(run)


def test_scores_that_were_not_compared_use_up_no_patience(images, tmp_path, script):
    script[0].update({8: MOST, 12: MOST})
    script[1].update(zip(range(4, 25, 4), (50, 0, 0, 10, 10, 10)))
    assert (
        summary(small("finetune", images, tmp_path / "run", "--epochs 6 --early_stopping 2"))[
            "steps"
        ]
        == 20
    )


@pytest.mark.parametrize(
    ("counts", "reason"), [({"ant": 9, "bee": 9}, "too few"), ({"ant": 50}, "one class")]
)
def test_a_small_or_one_class_set_does_not_choose(images, tmp_path, capsys, counts, reason):
    shutil.rmtree(images / "val")
    write_images(images / "val", counts, size=(8, 8), seed=3)
    (images / "val" / "ant").rename(images / "val" / "dog")  # So that learning lowers its score.
    run = small("finetune", images, tmp_path / "run", "--epochs 3 --best_metric loss")
    said = capsys.readouterr()
    assert "does not choose" in said.err and "best so far" not in said.out
    assert reason in summary(run)["best"]["not_chosen"] and reason in page(run)
    torch.testing.assert_close(tensors(run / "best.safetensors"), tensors(run), atol=0, rtol=0)
    assert (summary(run)["best"]["balanced_acc"] is None) == (reason == "one class")


def test_a_model_that_learnt_nothing_says_so_and_the_log_has_the_metric(images, tmp_path, capsys):
    flags = "--epochs 3 --print_freq 8 --best_metric auroc"
    idle = small("finetune", images, tmp_path / "idle", f"{flags} --freeze '*.*.*' head.weight")
    said, last = capsys.readouterr(), events(idle, "eval")[-1]
    assert f"auroc {last['auroc']:.2f}%" in said.out
    assert last["majority_acc1"] == pytest.approx(100 * 4 / 13)
    for text in (said.err, page(idle)):
        assert "does no better than the majority class" in text
    assert "epoch 3<" in page(idle)
    good = small("finetune", images, tmp_path / "good", "--epochs 6 --lr 5e-3")
    assert "no better" not in capsys.readouterr().err + page(good)


def test_eval_names_its_split_and_applies_stored_thresholds(tmp_path, capsys):
    data = write_images(tmp_path / "data", {"no": 3, "yes": 1}, size=(16, 16))
    for least, accuracy in ((0.0, 25), (1.0, 75)):
        save_weights(tmp_path / "w", small_weights(classes=("no", "yes"), thresholds=(least,)))
        flags = ("--resume", tmp_path / "w", "--data_path", data, "--output", tmp_path / "out")
        assert ipumae("finetune", "--eval", *flags, "--device", "cpu") == 0
        assert summary(tmp_path / "out")["eval"]["acc1"] == accuracy
    assert "All images: acc1" in capsys.readouterr().out
    assert "Validation" not in page(tmp_path / "out").partition('id="curves"')[0]


def test_thresholds_decide_several_labels():
    rng, least = np.random.default_rng(0), [0.2, 0.5, 0.9]
    logits, labels = rng.normal(size=(50, 3)) * 2, rng.integers(0, 2, (50, 3))
    wanted = metrics.f1_score(labels, 1 / (1 + np.exp(-logits)) >= least, average="macro")
    assert score(logits, labels, "abc", thresholds=least).summary["macro_f1"] == pytest.approx(
        100 * wanted
    )


@pytest.mark.parametrize("several", [False, True])
def test_memory_does_not_follow_images_times_classes(monkeypatch, several):
    monkeypatch.setattr(scoring, "_BLOCK_VALUES", 1 << 14)
    rng, images, classes = np.random.default_rng(0), 2000, 1000
    features, weight = rng.integers(-2, 3, (images, 4)) / 2, rng.integers(-2, 3, (classes, 4)) / 2
    own = rng.permutation(images) % classes
    labels = np.eye(classes, dtype=np.int8)[own] if several else own
    task = Task(labels, [str(n) for n in range(classes)])
    tracemalloc.start()
    found = score_batches(linear_batches(features, weight, np.zeros(classes)), task)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images * classes * 4 / 2
    monkeypatch.undo()
    assert found == score(features @ weight.T, labels, task.classes)


def without_kept_logits(*argv):
    scorer.MOST_KEPT_LOGITS = 0
    return commands(*argv)


@pytest.mark.slow
def test_ranks_that_keep_no_logits_give_the_scores_of_one_process(images, tmp_path):
    (images / "val" / "bee" / "001.png").write_bytes(b"")
    run = small("finetune", images, tmp_path / "run")
    argv = ["finetune", "--eval", f"--resume={run}", f"--data_path={images}", "--device=cpu"]
    assert ipumae(*argv, "--output", tmp_path / "one") == 0
    Job(2, without_kept_logits, [*argv, "--batch_size=4", f"--output={tmp_path / 'two'}"]).succeed()
    one, two = (summary(tmp_path / name)["eval"] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-5) and (two["n"], two["unreadable"]) == (12, 1)
