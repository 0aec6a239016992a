"""Held-out splits and label budgets."""

import numpy as np
import pytest

from ipumae.util.data.samples import ArraySamples
from ipumae.util.data.splitting import hold_out, take_labels
from ipumae.util.errors import UserError


def samples_with(labels, groups=None):
    samples = ArraySamples(np.zeros((len(labels), 1, 1), np.uint8), np.array(labels))
    samples.groups = None if groups is None else np.array(groups, np.int32)
    return samples


def test_the_split_is_a_seeded_stratified_partition():
    rng = np.random.default_rng(0)
    for seed in range(30):
        sizes, fraction = rng.integers(20, 200, rng.integers(1, 8)), rng.uniform(0.05, 0.5)
        labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        samples = samples_with(labels)
        train, val = hold_out(samples, fraction, seed)
        assert sorted([*train, *val]) == list(range(len(labels)))
        assert len(val) == round(fraction * len(labels))
        assert np.abs(np.bincount(labels[val]) - fraction * sizes).max() < 1
        assert np.array_equal(val, hold_out(samples, fraction, seed)[1])
        assert not np.array_equal(val, hold_out(samples, fraction, seed + 1)[1])


def test_rare_classes_are_scored_and_still_trained_on():
    labels = np.array([0] * 96 + [1] * 3 + [2] + [-1] * 20)
    assert np.bincount(labels[hold_out(samples_with(labels), 0.1, 0)[1]]).tolist() == [9, 1]


def test_unlabelled_and_tiny_sets():
    unlabelled = ArraySamples(np.zeros((50, 1, 1), np.uint8))
    assert [len(hold_out(unlabelled, f, 0)[1]) for f in (0, 0.001, 0.2, 0.999)] == [0, 1, 10, 49]
    with pytest.raises(UserError, match="each image is the only one"):
        hold_out(samples_with([0, 1]), 0.5, 0)
    with pytest.raises(UserError, match="each group is the only one"):
        hold_out(samples_with([0, 0, 1, 1], [5, 5, 5, 5]), 0.5, 0)


@pytest.mark.parametrize(("fraction", "held"), [(0.01, 6), (0.1, 6), (0.2, 12), (0.4, 24)])
def test_patients_stay_whole(fraction, held):
    groups = np.repeat(np.arange(10), 6)
    choices = set()
    for seed in range(10):
        train, val = hold_out(samples_with(groups % 2, groups), fraction, seed)
        assert len(val) == held and not set(groups[train]) & set(groups[val])
        assert held == 6 or (groups[val] % 2).mean() == 0.5
        choices.add(tuple(val))
    assert len(choices) > 3


def test_uneven_groups_come_near_each_class_share():
    rng = np.random.default_rng(1)
    groups, labels = rng.integers(0, 300, 3000), rng.choice(3, 3000, p=[0.7, 0.2, 0.1])
    train, val = hold_out(samples_with(labels, groups), 0.2, 0)
    assert not set(groups[train]) & set(groups[val])
    assert np.bincount(labels[val]) / np.bincount(labels) == pytest.approx([0.2] * 3, abs=0.03)


def test_multi_label_rows_go_by_their_rarest_label():
    labels = np.zeros((100, 2), np.int8)
    labels[:80, 0], labels[:10, 1] = 1, 1
    for seed in range(5):
        assert labels[hold_out(samples_with(labels), 0.2, seed)[1]].sum(axis=0).tolist() == [16, 2]


def test_label_budgets_are_nested_and_stratified():
    labels = np.random.default_rng(0).permutation([0] * 700 + [1] * 290 + [2] * 10 + [-1] * 50)
    samples, before = samples_with(labels), set()
    for count, expected in [(3, [1, 1, 1]), (100, [70, 29, 1]), (500, [350, 145, 5])]:
        rows = take_labels(samples, count, 7)
        assert np.bincount(labels[rows]).tolist() == expected
        assert before < set(rows)
        before = set(rows)
    assert set(take_labels(samples, 500, 8)) != before
    assert len(take_labels(samples, 5000, 7)) == 1000
