"""The choice of images, on arrays."""

import numpy as np
import pytest

from ipumae.core.label_kinds import OneClass, SeveralLabels
from ipumae.core.labelling.choice import choose
from ipumae.core.labelling.embedding import Embedder
from ipumae.core.labelling.learner import Learner

NONE = np.zeros(0, int)


def pool_of(sizes, spread=0.3, seed=0):
    """An embedding with a cluster of each size, each image's cluster, and its lot."""
    rng = np.random.default_rng(seed)
    cluster = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    features = rng.normal(size=(len(sizes), 32))[cluster] + rng.normal(
        0, spread, (len(cluster), 32)
    )
    return embedded(features, rng.normal(size=(len(cluster), 192))), cluster, lots(len(cluster))


def embedded(features, thumbnails):
    return Embedder(len(features), [[1.0]]).add(features, thumbnails, np.ones(len(features), bool))


def lots(count):
    return np.random.default_rng(1).integers(1 << 32, size=count)


def by_model(picks):
    return np.array([x.row for x in picks if not x.is_random])


@pytest.mark.parametrize("seed", range(5))
def test_the_first_images_cover_the_modes(seed):
    pool, cluster, drawn = pool_of([200, 100, 50, 30, 20, 20, 15], seed=seed)
    picks = choose(pool, drawn, 20, NONE, np.arange(len(pool)))
    assert len({x.row for x in picks}) == 20 and len(by_model(picks)) == 14
    assert set(cluster[by_model(picks)]) == set(range(7))


@pytest.mark.parametrize("seed", range(5))
def test_later_images_are_doubtful_or_of_a_class_that_was_never_seen(seed):
    pool, cluster, drawn = pool_of([500, 490, 10], seed=seed)
    known = np.flatnonzero(cluster < 2)[:20]
    free = np.setdiff1d(np.arange(1000), known)
    doubt = np.random.default_rng(seed).random(1000) * (cluster < 2)
    rows = by_model(choose(pool, drawn, 20, known, free, doubt))
    assert (doubt[rows] > 0.8).sum() >= 11 and 2 in cluster[rows]


def test_doubt_decides_in_a_small_pile_too():
    pool, _, drawn = pool_of([100, 100])
    doubt = np.random.default_rng(0).random(200)
    rows = by_model(choose(pool, drawn, 20, np.arange(20), np.arange(20, 200), doubt))
    assert (doubt[rows] > 0.8).sum() >= 11


def test_the_random_share_does_not_depend_on_the_model():
    pool, _, drawn = pool_of([300, 300])
    shares = []
    for seed in (0, 1):
        known, doubt = NONE, np.random.default_rng(seed).random(600)
        shares.append([])
        for _ in range(25):
            picks = choose(pool, drawn, 20, known, np.setdiff1d(np.arange(600), known), doubt)
            known = np.r_[known, [x.row for x in picks]]
            shares[-1] += [x.row for x in picks if x.is_random]
    assert shares[0] == shares[1] and len(shares[0]) == 150


def test_no_two_near_copies_are_asked_for_but_parts_that_look_alike_are():
    rng, original = np.random.default_rng(0), np.arange(150) % 30
    features, pixels = (
        rng.normal(size=(30, n))[original] + rng.normal(0, 0.1, (150, n)) for n in (32, 192)
    )
    pool, known, free = embedded(features, pixels), np.arange(5), np.arange(5, 150)
    picks = choose(pool, lots(150), 40, known, free)
    assert sorted(original[[x.row for x in picks]]) == list(range(5, 30))
    assert len(choose(pool, lots(150), 40, known, free, copies=True)) == 40
    parts = embedded(rng.normal(size=(150, 32)), pixels[[0] * 150])
    assert len(choose(parts, lots(150), 40, known, free)) == 40


def test_doubt_is_the_margin_and_leans_to_a_rare_class():
    chances = np.array([[0.7, 0.2, 0.1], [0.45, 0.5, 0.05], [0.7, 0.1, 0.2]])
    assert OneClass().margins(chances, np.ones(3)) == pytest.approx([0.5, 0.95, 0.5])
    common, _, rare = OneClass().margins(chances, np.array([0.4, 0.4, 0.8]))
    assert rare > common
    assert SeveralLabels().margins(chances, np.ones(3)) == pytest.approx([0.6, 1.0, 0.6])


def test_the_score_of_chosen_labels_is_that_of_new_images():
    pool, cluster, drawn = pool_of([500] * 4, spread=2.4)
    known, is_random, doubt = NONE, [], None
    for _ in range(12):
        picks = choose(pool, drawn, 20, known, np.setdiff1d(np.arange(2000), known), doubt)
        known = np.r_[known, [x.row for x in picks]]
        is_random += [x.is_random for x in picks]
        learner = Learner(pool, known, cluster[known], "abcd")
        said, doubt = learner.suggestions()
    accuracy = 100 * np.delete(said == cluster, known).mean()
    low, high = learner.assess(np.array(is_random)).score["interval"]
    assert low < accuracy < high
    assert learner.assess(np.ones(240, bool)).score["interval"][1] < accuracy
