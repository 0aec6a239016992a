"""Calibration, thresholds, intervals and neighbours, against plain formulas and simulations."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax
from sklearn import metrics
from support import ROOT

from ipumae.core.evaluation import calibration, copies
from ipumae.core.evaluation.handedness import mirroring_misleads
from ipumae.core.evaluation.held_out import Judge, metric_for
from ipumae.core.label_kinds import OneClass, SeveralLabels
from ipumae.util.errors import UserError


def drawn(count, classes, seed=0, spread=1.5, shift=0.0):
    """True logits, and labels that are drawn from them."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, spread, (count, classes)) + shift * np.arange(classes)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def judge_of(labels, classes, metric=None, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    return Judge(labels, tuple(map(str, range(classes))), groups, np.bincount(labels), metric)


@pytest.fixture(scope="module")
def clothes():
    with np.load(ROOT / "assets" / "fashion-mnist.npz") as sample:
        return sample["train_images"][:400], sample["train_labels"][:400]


def test_the_loss_is_scikit_learns():
    logits, labels = drawn(50, 4)
    wanted = metrics.log_loss(labels, softmax(logits, 1))
    assert OneClass().losses(logits, labels).mean() == pytest.approx(wanted)
    several = (logits + labels[:, None] > 1).astype(np.int8)
    wanted = metrics.log_loss(several.ravel(), expit(logits).ravel())
    assert SeveralLabels().losses(logits, several).mean() == pytest.approx(wanted)


@pytest.mark.parametrize("factor", [0.4, 3.0])
def test_the_temperature_undoes_too_little_or_too_much_confidence(factor):
    logits, labels = drawn(4000, 5)
    bias = np.array([1.0, -1, 0, 0.5, -0.5])
    found = calibration.calibrate(factor * (logits - bias), labels, 0.0)
    assert found.temperature == pytest.approx(factor, rel=0.1)
    assert found.offsets == pytest.approx(bias, abs=0.15)


def test_a_few_right_answers_do_not_make_a_model_certain():
    labels = np.arange(10) % 2
    logits = 2.0 * np.eye(2)[labels]
    sure = softmax(calibration.calibrate(logits, labels, 0.0)(logits), 1).max()
    assert 0.85 < sure < 1 - 0.5 / 12


@pytest.mark.parametrize(
    ("metric", "measure"),
    [
        ("acc1", metrics.accuracy_score),
        ("balanced_acc", metrics.balanced_accuracy_score),
        (None, lambda *pair: metrics.f1_score(*pair, average="macro")),
    ],
)
def test_a_threshold_is_nearly_the_best_for_its_score(metric, measure):
    logits, labels = drawn(6000, 2, spread=1.0, shift=-2.5)
    (threshold,), p = (
        calibration.metric_thresholds(logits, OneClass(), metric),
        softmax(logits, 1)[:, 1],
    )
    best = max(measure(labels, p >= t) for t in np.linspace(0.05, 0.7, 14))
    assert measure(labels, p >= threshold) > best - 0.01
    assert (OneClass().answers(logits, (threshold,)) == (p >= threshold)).all()


def test_intervals_hold_the_true_score_and_widen_for_groups():
    held = []
    for seed in range(40):
        right = np.random.default_rng(seed).random(60) < 0.8
        labels = np.arange(60) % 3
        outputs = np.eye(3)[np.where(right, labels, (labels + 1) % 3)]
        low, high = judge_of(labels, 3).verdict(outputs).interval
        held.append(low <= 80 <= high)
    assert sum(held) >= 36
    repeated = (np.repeat(labels, 10), 3)
    alone = judge_of(*repeated).verdict(np.repeat(outputs, 10, 0)).interval
    grouped = judge_of(*repeated, groups=np.arange(600) // 10).verdict(np.repeat(outputs, 10, 0))
    assert np.ptp(grouped.interval) == pytest.approx(high - low, rel=0.2)
    assert np.ptp(grouped.interval) > 2.5 * np.ptp(alone)
    assert judge_of(labels, 3).verdict(np.eye(3)[labels]).interval[0] < 95


@pytest.mark.parametrize("metric", [None, "auroc"])
def test_models_are_compared_on_the_images_that_both_have(metric):
    good, labels = drawn(400, 3)
    judge = judge_of(labels, 3, metric)
    noisy = good + np.random.default_rng(1).normal(0, 3, good.shape)
    noisy[200:] = np.nan
    good, noisy = judge.verdict(good), judge.verdict(noisy)
    (lead, images), gains = judge.lead(good, noisy), noisy.losses - good.losses[:200]
    assert (lead, images) == (pytest.approx(gains.mean() / gains.std() * 200**0.5), 200)
    assert lead > 2 and judge.lead(noisy, good)[0] == -lead and judge.lead(good, good)[0] == 0


def test_the_best_of_many_equal_models_is_not_flattered():
    picked, claimed = [], []
    for seed in range(12):
        rng, labels = np.random.default_rng(seed), np.arange(60) % 2
        judge = judge_of(labels, 2, "acc1")
        # Each is right with a chance of 76%.
        field = [judge.verdict(np.eye(2)[labels] + rng.normal(size=(60, 2))) for _ in range(12)]
        winner, *rivals = sorted(field, key=lambda x: x.loss)
        picked.append(winner.score)
        claimed.append(judge.less_luck(winner, rivals).score)
    assert np.mean(picked) > 82 and np.mean(claimed) == pytest.approx(76, abs=3)


def test_a_score_of_another_kind_of_label_is_refused():
    with pytest.raises(UserError, match="rmse is not a score for one label"):
        metric_for(np.arange(4), "rmse")


def test_a_recompressed_copy_is_a_near_duplicate_and_another_trouser_is_not(clothes):
    images, again = clothes[0], []
    for pixels in images[:5]:
        file = io.BytesIO()
        Image.fromarray(pixels).resize((56, 56)).save(file, "JPEG", quality=85)
        again.append(np.asarray(Image.open(file).resize((28, 28), Image.Resampling.LANCZOS)))
    pixels = np.concatenate([images, again]).reshape(405, -1).astype(np.float32)
    groups = copies.near_copies(pixels, np.r_[clothes[1], clothes[1][:5]])
    assert (groups[:5] == groups[400:]).all() and len(set(groups)) == 400


def test_mirroring_misleads_only_where_left_and_right_decide(clothes):
    images, labels = clothes[0][..., None].astype(np.float32), clothes[1]
    assert not mirroring_misleads(images, labels)
    shoes = images[np.isin(labels, (5, 7, 9))]
    facing = np.arange(np.isin(labels, (5, 7, 9)).sum()) % 2
    shoes[facing == 1] = shoes[facing == 1, :, ::-1]
    assert mirroring_misleads(shoes, facing)


def test_suspicion():
    logits = np.log([[0.7, 0.2, 0.1], [0.45, 0.5, 0.05]])
    scores, suggested = OneClass().suspicion(logits, np.array([2, 1])), OneClass().answers(logits)
    assert (scores, suggested.tolist()) == (pytest.approx([0.9, 0.5]), [0, 1])
    unknown = SeveralLabels().suspicion(np.array([[9.0, 0.0]]), np.array([[-1, 1]], np.int8))
    assert unknown == pytest.approx([0.5])
