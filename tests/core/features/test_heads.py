"""Heads on arrays, against scikit-learn and against simulations whose answer is known."""

import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

from ipumae.core.evaluation import ridge as ours
from ipumae.core.features import heads
from ipumae.core.features.folds import deal_folds, folds_of
from ipumae.core.features.projection import Projection
from ipumae.core.features.workspace import Workspace


@pytest.mark.parametrize("width", [5, 60])
@pytest.mark.parametrize("intercept", [False, True])
def test_left_out_values_are_those_of_ridge_without_the_group(width, intercept):
    rng = np.random.default_rng(0)
    x, targets = rng.normal(size=(24, width)).astype(np.float32), rng.normal(size=(24, 3))
    weights, groups = rng.uniform(0.3, 3, 24), np.r_[np.arange(12), 12 + np.arange(12) // 4]
    solver = ours.Ridge(x / 4, weights, intercept)
    for penalty, rows, values in solver.groups_left_out(targets, groups, heads.PENALTIES):
        for row, value in zip(rows, values):
            rest = groups != groups[row]
            ridge = Ridge(penalty, fit_intercept=intercept).fit(
                x[rest] / 4, targets[rest], weights[rest]
            )
            assert value == pytest.approx(ridge.predict(x[[row]] / 4)[0], abs=2e-3)


@pytest.mark.parametrize("width", [5, 60])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_solution_and_each_images_left_out_value_are_scikit_learns(width, intercept):
    rng = np.random.default_rng(0)
    x, targets, weights = rng.normal(size=(24, width)), rng.normal(size=(24, 3)), rng.random(24) + 1
    solver, theirs = ours.Ridge(x.copy(), weights, intercept), Ridge(2.0, fit_intercept=intercept)
    wanted = theirs.fit(x, targets, weights).predict(x)
    fitted, left_out = solver.fitted_and_left_out(targets, 2.0)
    assert solver.solve(targets, 2.0)(x) == pytest.approx(wanted) and fitted == pytest.approx(
        wanted
    )
    theirs.fit(x[1:], targets[1:], weights[1:])
    assert left_out[0] == pytest.approx(theirs.predict(x[:1])[0])


@pytest.mark.parametrize("pool", [150, 1500])
def test_the_pool_and_held_out_labels_are_answered_as_new_images_are(pool):
    """With more features than images, a head could learn its own guesses by heart."""
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 60 + 2 * pool, p=(0.45, 0.3, 0.15, 0.1))
    x = clusters(rng, labels, 400, 0.17)
    space = Workspace.of(x[:60], x[60:-pool], labels[:60], np.arange(60), 4)
    head = space.with_pool(space.every_row)
    own, new = head(space.pool), head(space.components(x[-pool:]))
    limit = np.median(new.max(1))
    assert np.mean(own.max(1) > limit) < 0.68
    is_right = (own.argmax(1) == labels[60:-pool])[own.max(1) > limit]
    wanted = (new.argmax(1) == labels[-pool:])[new.max(1) > limit]
    assert is_right.mean() > wanted.mean() - 0.05
    held_out = space.held_out(space.with_pool, folds_of(labels[:60], np.arange(60), 10))
    assert held_out.mean(0) == pytest.approx(new.mean(0), abs=0.7)


@pytest.mark.parametrize("width", [8, 200])
def test_components_keep_the_products_of_standardised_features_and_lead_back(width):
    rng = np.random.default_rng(0)
    x = rng.normal(5, rng.uniform(1, 3, width), (30, width)).astype(np.float16)
    projection = Projection([[1, 1], [0, 1]]).fit(x)
    plain = StandardScaler().fit_transform(x.astype(float))
    z = projection.transform(x)
    for view, part in zip(np.split(z, projection.widths[:1], 1), (plain, plain[:, width // 2 :])):
        assert view @ view.T == pytest.approx(part @ part.T / part.shape[1], abs=1e-3)
    weight = rng.normal(size=(3, z.shape[1]))
    bias = rng.normal(size=3)
    new = x[::-1] + np.float16(1)
    whole, offset = projection.on_features(weight, bias)
    assert new @ whole.T + offset == pytest.approx(
        projection.transform(new) @ weight.T + bias, abs=1e-3
    )


def clusters(rng, labels, width=200, apart=0.3):
    return (rng.normal(size=(len(labels), width)) + apart * CENTRES[labels, :width]).astype(
        np.float16
    )


CENTRES = np.random.default_rng(99).normal(size=(8, 400))


def scores(shares, labelled, seed):
    """Of the labels alone and with a pool that has these class shares."""
    rng, count = np.random.default_rng(seed), len(shares)
    pool, test = rng.choice(count, 600, p=np.divide(shares, sum(shares))), np.arange(600) % count
    x = clusters(rng, np.r_[labelled, pool], apart=0.25)
    space = Workspace.of(*np.split(x, [len(labelled)]), labelled, np.arange(len(labelled)), count)
    rows = np.arange(len(labelled))
    new = space.components(clusters(rng, test, apart=0.25))
    said = (head(new).argmax(1) for head in (space.alone(rows), space.with_pool(rows)))
    return [100 * balanced_accuracy_score(test, x) for x in said]


@pytest.mark.parametrize(
    "shares", [(1, 1, 1, 1), (10, 5, 2, 1), (1, 1, 1, 0), (19, 1), (30, 1, 1, 1)], ids=str
)
def test_the_pool_helps_or_does_little_harm_whatever_its_shares(shares):
    labelled = np.arange(10 * len(shares)) % len(shares)
    alone, with_pool = np.mean([scores(shares, labelled, seed) for seed in range(3)], axis=0)
    assert with_pool > alone + (3 if len(set(shares)) == 1 else -3)


@pytest.mark.parametrize("pool", [0, 10, 60, 300])
def test_uneven_labels_do_as_well_as_logistic_regression_beside_any_pool(pool):
    rng = np.random.default_rng(0)
    labels, test = np.repeat(np.arange(5), [20, 16, 12, 7, 5]), np.arange(1000) % 5
    x, new = clusters(rng, np.r_[labels, rng.choice(labels, pool)], 400), clusters(rng, test, 400)
    space = Workspace.of(x[:60], x[60:], labels, np.arange(60), 5)
    ours = space.alone(np.arange(60))(space.components(new)).argmax(1)
    theirs = LogisticRegression(C=0.1, class_weight="balanced").fit(x[:60], labels).predict(new)
    assert np.mean(ours == test) >= np.mean(theirs == test) - 0.02


def test_the_weight_of_a_view_follows_the_data():
    rng, labels = np.random.default_rng(0), np.arange(80) % 4
    useful, noise = clusters(rng, labels, 100, 0.5), clusters(rng, labels, 100, 0)
    for x, wanted in ((np.c_[useful, noise], 0), (np.c_[noise, useful], 1)):
        space = Workspace.of(x, x[:0], labels, np.arange(80), 4, [[1, 0], [0, 1]])
        head = heads.RidgeHead(space.width, space.projection.widths)
        assert head.fit(space.x, labels, np.arange(80), space.x[:0]).mix[wanted] > 0.6


def test_a_row_that_is_not_learnt_from_cannot_change_the_head():
    rng, labels = np.random.default_rng(0), np.arange(40) % 4
    x, rows = clusters(rng, np.arange(140) % 4), np.arange(30)
    first, second = (
        Workspace.of(x[:40], x[40:], y, np.arange(40), 4).with_pool(rows)
        for y in (labels, np.r_[labels[:30], [0] * 10])
    )
    assert np.array_equal(first.weight, second.weight)


def test_a_number_of_any_scale():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(300, 5)) @ rng.normal(size=(5, 50))).astype(np.float16)
    values = 1e9 + 1e-3 * x[:, 0].astype(float)
    space = Workspace.of(x[:60], x[60:], values[:60], np.arange(60), 1)
    for head in (space.alone(np.arange(60)), space.with_pool(np.arange(60))):
        assert np.std(space.outputs(head, space.x)[:, 0] - values) < 0.2 * values.std()


def test_twenty_thousand_classes_take_bounded_memory():
    rng, labels = np.random.default_rng(0), np.arange(22_000) % 20_000
    x = (rng.normal(size=(20_000, 32))[labels] + rng.normal(0, 0.1, (22_000, 32))).astype(
        np.float16
    )
    tracemalloc.start()
    space = Workspace.of(x, x[:0], labels, np.arange(22_000), 20_000)
    head = space.alone(np.arange(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 and (head(space.x[-50:]).argmax(1) == labels[-50:]).all()


def test_folds_keep_groups_whole_and_spread_each_class():
    rng = np.random.default_rng(0)
    groups = rng.integers(60, size=300)
    folds = deal_folds(groups % 3, groups, 5, seed=0)
    assert len(np.unique(np.c_[groups, folds], axis=0)) == len(set(groups))
    assert np.ptp(np.bincount(folds * 3 + groups % 3).reshape(5, 3), axis=0).max() <= 4
