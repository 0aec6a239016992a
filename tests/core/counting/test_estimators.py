"""The intervals of counts, in simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from ipumae.core.counting.estimators import Images, class_totals, value_totals

MIXES = np.array([[0.8, 0.15, 0.05], [0.05, 0.25, 0.7], [0.3, 0.4, 0.3]])


def pile(seed, count=1600):
    """From a model that is too sure of itself, and too fond of the first class."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(3, size=count)
    truth = (rng.random(count)[:, None] > MIXES[cells].cumsum(1)).sum(1)
    chances = softmax(4 * (rng.normal(size=(count, 3)) + 2.2 * np.eye(3)[truth] + [0.5, 0, 0]), 1)
    return Images(chances, chances.argmax(1), cells), truth


@pytest.mark.parametrize("cells", [1, 3])
def test_intervals_hold_and_are_narrower_than_those_of_the_labels_alone(cells):
    held, widths, plain = [], [], []
    for seed in range(20):
        images, truth = pile(seed)
        images = Images(images.outputs, images.answers, images.cells % cells)
        found = class_totals(images[100:], images[:100], truth[:100], cells)
        for cell, n in np.ndindex(cells, 3):
            rest, checks = (truth[x][images.cells[x] == cell] == n for x in np.s_[100:, :100])
            alone = stats.binomtest(int(checks.sum()), len(checks)).proportion_ci()
            held.append(found.low[cell, n] <= rest.sum() <= found.high[cell, n])
            widths.append((found.high - found.low)[cell, n] / len(rest) / (alone.high - alone.low))
            said = (images.answers[100:][images.cells[100:] == cell] == n).sum()
            plain.append((said - rest.sum(), found.estimate[cell, n] - rest.sum()))
        assert found.estimate.sum(1) == pytest.approx(np.bincount(images.cells[100:]))
    assert np.mean(held) >= 0.9 and np.mean(widths) < 0.9
    assert np.abs(plain).mean(0)[1] < np.abs(plain).mean(0)[0]


def test_a_sums_interval_holds_for_a_biased_model():
    held = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        truth = rng.normal(5, 2, 1000)
        images = Images((truth + rng.normal(0.7, 1, 1000))[:, None], *np.zeros((2, 1000), int))
        found = value_totals(images[50:], images[:50], truth[:50], 1)
        held.append(found.low[0, 0] <= truth[50:].sum() <= found.high[0, 0])
    assert 0.91 < np.mean(held) < 0.99
