"""A regression's scores and its ridge solver, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ipumae.core.evaluation.scores import score
from ipumae.core.features.folds import numbered_folds as folds
from ipumae.core.features.heads import PENALTIES
from ipumae.core.features.linear_probe import solve

SCALES = [(0, 1), (0, 1e-6), (1e9, 0.5)]


@pytest.mark.parametrize(("offset", "unit"), SCALES)
def test_scores_are_those_of_scikit_learn(offset, unit):
    rng = np.random.default_rng(0)
    true = rng.integers(0, 4, 60) * unit + offset
    said = true + rng.normal(size=60).round(1) * unit
    labels = np.append(true, np.nan)
    scores = score(np.append(said, 0)[:, None], labels, ["size"])
    expected = {
        "n": 60,
        "rmse": metrics.mean_squared_error(true, said) ** 0.5,
        "mae": metrics.mean_absolute_error(true, said),
        "r2": metrics.r2_score(true, said),
        "spearman": spearmanr(true, said)[0],
    }
    assert {name: scores.summary[name] for name in expected} == pytest.approx(
        expected, abs=0, rel=1e-6
    )
    assert scores.mistakes[0]["index"] == np.abs(true - said).argmax()
    assert scores.points == np.stack([true, said], 1).tolist()


def test_undefined_scores_are_none():
    def summary(said, true):
        return score(np.array(said, float)[:, None], np.array(true, float), ["size"]).summary

    assert summary([1, 1], [0, 2])["spearman"] is None
    assert (summary([0, 2], [1, 1])["r2"], summary([0, 2], [1, 1])["rmse"]) == (None, 1)
    assert summary([np.nan, 2], [1, 2])["rmse"] is None
    assert summary([1], [np.nan])["n"] == 0


def test_the_interval_of_the_rmse_holds_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    found = [score(rng.normal(size=(100, 1)), np.zeros(100), ["y"]).summary for _ in range(400)]
    assert 0.91 < np.mean([x["rmse_low"] < 1 < x["rmse_high"] for x in found]) < 0.98


@pytest.mark.parametrize("width", [5, 70])
@pytest.mark.parametrize(("offset", "unit"), SCALES)
def test_the_solver_is_cross_validated_ridge_regression(width, offset, unit):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(40, width)) * rng.uniform(1, 3, width) + 2
    y = x[:, :3].sum(1) + rng.normal(size=40)
    labels = y * unit + offset
    found = solve(x, labels, None, ("y",), 0)
    # Our features have a total variance of one.
    theirs = make_pipeline(StandardScaler(), RidgeCV(width * np.array(PENALTIES))).fit(x, y)
    assert (found.head(x)[:, 0] - offset) / unit == pytest.approx(theirs.predict(x), abs=0.02)
    held = cross_val_predict(theirs, x, y, cv=folds(labels, None, 0))
    errors = ((found.held_out[:, 0] - offset) / unit - y, held - y)
    assert np.std(errors[0]) == pytest.approx(np.std(errors[1]), rel=0.15)


def test_folds_of_numbers_span_the_range_and_keep_groups_whole():
    labels, groups = np.arange(100.0), np.arange(100) % 20
    assert all(np.ptp(labels[unseen]) > 80 for _, unseen in folds(labels, None, 0))
    parts = folds(labels, groups, 0)
    assert sorted(np.concatenate([unseen for _, unseen in parts])) == list(range(100))
    assert not any(set(groups[known]) & set(groups[unseen]) for known, unseen in parts)
