import json

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from ipumae.core.evaluation.scores import mean_interval, score
from ipumae.core.label_kinds import OneClass, SeveralLabels, scoring

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def names(count):
    return [f"class {index}" for index in range(count)]


def sample(seed, rows=300, count=7, ties=False):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) ** 2 * count // rows**2)  # Unbalanced.
    logits = 2 * rng.normal(size=(rows, count)) + 2 * np.eye(count)[labels]
    if ties:  # Equal logits within rows, and equal rows under different labels.
        logits = np.round(logits / 2)[rng.integers(0, 12, rows)] + np.eye(count)[0] / 3
    return logits.astype(np.float32), labels


def percent(value):
    return pytest.approx(100 * value, abs=1e-7)


def column(scores, key):
    return np.array([entry[key] for entry in scores.per_class], float)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_one_label_equals_scikit_learn(seed, ties, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_VALUES", 700)
    logits, labels = sample(seed, ties=ties)
    chances = special.softmax(logits.astype(float), axis=1)
    predicted = logits.argmax(1)
    found = score(logits, labels, names(7), top_k=(3, 5))
    summary = found.summary

    assert summary["n"] == 300
    assert summary["loss"] == pytest.approx(metrics.log_loss(labels, chances))
    assert summary["acc1"] == percent(metrics.accuracy_score(labels, predicted))
    for k in (3, 5):  # scikit-learn gives a tie to the last class, so it gets them reversed.
        expected = metrics.top_k_accuracy_score(6 - labels, logits[:, ::-1], k=k)
        assert summary[f"acc{k}"] == percent(expected)
    assert summary["balanced_acc"] == percent(metrics.balanced_accuracy_score(labels, predicted))
    assert summary["macro_f1"] == percent(metrics.f1_score(labels, predicted, average="macro"))
    assert summary["auroc"] == percent(metrics.roc_auc_score(labels, chances, multi_class="ovr"))
    interval = stats.binomtest(int((predicted == labels).sum()), 300).proportion_ci(method="wilson")
    assert (summary["acc1_low"], summary["acc1_high"]) == tuple(map(percent, interval))

    expected = metrics.precision_recall_fscore_support(labels, predicted, zero_division=0)
    for key, values in zip(("precision", "recall", "f1"), expected):
        np.testing.assert_allclose(np.nan_to_num(column(found, key)), 100 * values)
    assert column(found, "support").tolist() == expected[3].tolist()
    matrix = metrics.confusion_matrix(labels, predicted)
    assert found.confusion == [[i, j, matrix[i, j]] for i, j in np.argwhere(matrix)]


def test_calibration_error_equals_the_plain_formula():
    logits, labels = sample(0)
    chances = special.softmax(logits.astype(float), axis=1)
    confidence, right = chances.max(1), chances.argmax(1) == labels
    expected = 0
    for index in range(15):
        inside = (confidence > index / 15) & (confidence <= (index + 1) / 15)
        if inside.any():
            expected += inside.mean() * abs(right[inside].mean() - confidence[inside].mean())
    assert score(logits, labels, names(7)).summary["ece"] == percent(expected)


def test_always_saying_the_majority_of_95_to_5():
    logits = np.tile(np.float32([2, 0]), (100, 1))
    found = score(logits, np.repeat([0, 1], [95, 5]), ["well", "ill"])
    summary = found.summary
    assert (summary["acc1"], summary["balanced_acc"], summary["auroc"]) == (95, 50, 50)
    assert round(summary["macro_f1"], 1) == 48.7
    assert found.per_class[1] == {
        "name": "ill",
        "support": 5,
        "precision": None,
        "recall": 0,
        "f1": 0,
    }
    assert score(logits, np.zeros(100, int), ["well", "ill"]).summary["auroc"] is None


def test_top_k_needs_more_classes_than_k():
    assert "acc5" not in score(*sample(0, count=5), names(5)).summary
    assert "acc5" in score(*sample(0, count=6), names(6)).summary
    assert score(*sample(0, count=1), names(1)).summary["acc1"] == 100


def test_a_class_that_nobody_has_or_says_changes_no_score():
    logits, labels = sample(1)
    wider = score(np.pad(logits, ((0, 0), (0, 1)), constant_values=-200), labels, names(8))
    assert wider.summary == pytest.approx(score(logits, labels, names(7)).summary)
    assert list(wider.per_class[7].values()) == ["class 7", 0, None, None, None]


def test_ignored_rows_are_left_out_and_mistakes_point_at_the_given_rows():
    logits, labels = sample(2)
    labels[::3], logits[0] = -1, np.nan
    before = logits.copy()
    found = score(logits, labels, names(7))
    np.testing.assert_array_equal(logits, before)
    kept = labels >= 0
    assert found.summary == score(logits[kept], labels[kept], names(7)).summary
    confidence = special.softmax(np.nan_to_num(logits).astype(float), axis=1).max(1)
    wrong = [
        row for row in np.argsort(-confidence) if labels[row] not in (-1, logits[row].argmax())
    ]
    assert found.mistakes == [
        {
            "index": row,
            "label": labels[row],
            "predicted": logits[row].argmax(),
            "probability": pytest.approx(confidence[row]),
        }
        for row in wrong[:24]
    ]


def test_excluded_classes_leave_the_softmax():
    logits, labels = sample(3)
    excluded = (np.random.default_rng(0).random(logits.shape) < 0.3) & ~np.eye(7, dtype=bool)[
        labels
    ]
    chances = special.softmax(np.where(excluded, -np.inf, logits.astype(float)), axis=1)
    logits[excluded] = np.nan  # What a model says of them does not matter.
    summary = score(logits, labels, names(7), excluded=excluded).summary
    assert summary["acc1"] == percent(metrics.accuracy_score(labels, chances.argmax(1)))
    assert summary["loss"] == pytest.approx(metrics.log_loss(labels, chances))
    assert summary["auroc"] == percent(metrics.roc_auc_score(labels, chances, multi_class="ovr"))


def test_an_excluded_label_is_wrong_at_every_k():
    excluded = np.array([[True, True, False], [True, True, True]])
    logits = np.zeros((2, 3), np.float32)
    summary = score(logits, np.array([0, 0]), names(3), top_k=(2,), excluded=excluded).summary
    assert (summary["acc1"], summary["acc2"], summary["loss"]) == (0, 0, None)


def test_accuracy_by_parent():
    classes = ["cat", "dog", "oak", "animal"]
    parents = {"cat": "animal", "dog": "animal", "oak": "tree"}
    logits = np.eye(4, dtype=np.float32)[[1, 2, 2, 3]]
    labels = np.array([0, 1, 2, 0])
    summary = score(logits, labels, classes, parents=parents).summary
    assert (summary["acc1"], summary["parent_acc"]) == (25, 50)
    assert "parent_acc" not in score(logits, labels, classes).summary


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_count_as_wrong(bad, several):
    labels = np.arange(12) % 6
    logits = (10 * np.eye(6) - 5)[labels].astype(np.float32)
    if several:
        labels = np.eye(6, dtype=np.int8)[labels]
    logits[:3, 0] = bad
    found = score(logits, labels, names(6), parents=dict.fromkeys(names(6), "all"))
    assert (found.summary["n"], found.summary["acc1"], found.summary["loss"]) == (12, 75, None)
    assert several or found.summary["acc5"] == found.summary["parent_acc"] == 75
    assert found.mistakes == []
    logits[:] = bad
    found = score(logits, labels, names(6))
    assert [found.summary[key] for key in ("acc1", "balanced_acc", "auroc")] == [0, 0, 0]
    json.dumps(vars(found), allow_nan=False)


def test_huge_logits_keep_a_finite_loss():
    logits = np.float32([[3e38, -3e38], [-3e38, 3e38]])
    assert score(logits, np.array([0, 0]), names(2)).summary["loss"] == pytest.approx(3e38)


@pytest.mark.parametrize("shape", [(0,), (4,), (0, 3), (4, 3)])
def test_with_no_rows_every_score_is_undefined(shape):
    found = score(np.zeros((shape[0], 3), np.float32), np.full(shape, -1, np.int8), names(3))
    assert found.summary.pop("n") == 0
    assert set(found.summary.values()) == {None}
    assert found.confusion == found.mistakes == []


def test_logits_of_the_wrong_width_are_refused():
    with pytest.raises(ValueError, match="6 classes"):
        score(*sample(0), names(6))


@pytest.mark.parametrize("ties", [False, True])
def test_several_labels_equal_scikit_learn(ties, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_VALUES", 700)
    rng = np.random.default_rng(4)
    labels = (rng.random((200, 5)) < 0.3).astype(np.int8)
    logits = (2 * rng.normal(size=labels.shape) + 4 * labels - 2).astype(np.float32)
    logits = np.round(logits) if ties else logits
    labels[:20] = -1
    found = score(logits, labels, names(5))
    truth, values = labels[20:], logits[20:].astype(float)
    balances = map(metrics.balanced_accuracy_score, truth.T, values.T > 0)
    assert found.summary == {
        "n": 180,
        "loss": pytest.approx(metrics.log_loss(truth.ravel(), special.expit(values).ravel())),
        "acc1": percent(metrics.accuracy_score(truth, values > 0)),
        "map": percent(metrics.average_precision_score(truth, values)),
        "balanced_acc": percent(np.mean(list(balances))),
        "macro_f1": percent(metrics.f1_score(truth, values > 0, average="macro")),
        "auroc": percent(metrics.roc_auc_score(truth, values)),
    }
    precision = metrics.precision_score(truth, values > 0, average=None)
    np.testing.assert_allclose(column(found, "precision"), 100 * precision)
    assert found.confusion == []
    json.dumps(vars(found), allow_nan=False)


def test_a_mistake_among_several_labels_is_one_class_given_or_missed():
    logits = np.float32([[1, 2], [-3, 1], [4, 9], [5, 9]])
    labels = np.int8([[1, 0], [1, 0], [1, 0], [1, -1]])
    excluded = np.array([[0, 0], [0, 0], [0, 1], [0, 0]], bool)
    found = score(logits, labels, names(2), excluded=excluded)
    assert found.summary["acc1"] == 50
    assert [tuple(mistake.values()) for mistake in found.mistakes] == [
        (1, 0, None, pytest.approx(special.expit(3))),
        (0, None, 1, pytest.approx(special.expit(2))),
    ]


def test_probabilities_equal_scipy():
    logits = 40 * sample(5)[0]
    logits[0, 0] = -np.inf
    np.testing.assert_allclose(OneClass().beliefs(logits), special.softmax(logits, 1), atol=1e-6)
    np.testing.assert_allclose(SeveralLabels().beliefs(logits), special.expit(logits), atol=1e-6)


@pytest.mark.parametrize("count", [2, 3, 4, 10, 31, 1000])
def test_mean_interval_equals_scipy(count):
    values = np.random.default_rng(count).normal(80, 3, count)
    expected = (values.mean(), stats.t.ppf(0.975, count - 1) * stats.sem(values))
    assert mean_interval(values) == pytest.approx(expected, rel=1e-6)


def test_one_seed_has_no_interval():
    assert mean_interval([71.5]) == (71.5, None)
