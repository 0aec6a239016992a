"""What `ok`, a threshold and a claim are worth, in simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from ipumae.core.evaluation.abstention import Reliability
from ipumae.core.evaluation.claims import Claims
from ipumae.core.evaluation.deciding import Pool, decide
from ipumae.core.evaluation.held_out import Judge
from ipumae.core.evaluation.intervals import counted_bound, grouped_interval, share_interval
from ipumae.core.labelling.suspects import suspicions


def outputs_for(rng, labels, classes, apart=3.0, shrunk=1.0):
    """Class 0's outputs are `shrunk` too low, as a rare class's held-out ones are."""
    noisy = rng.normal(size=(len(labels), classes)) + apart * np.eye(classes)[labels]
    return 2 * noisy - 2 * shrunk * np.eye(classes)[0]


def fitted(seed, counts, metric=None, catch=None, target=0.95, **world):
    """The claims from these labels, and the decision's outputs for 4,000 new images."""
    rng, classes = np.random.default_rng(seed), len(counts)
    labels = np.repeat(np.arange(classes), counts)
    pool, truth = (rng.choice(labels, count) for count in (600, 4000))
    names, groups = tuple("abcdefgh"[:classes]), np.arange(len(labels))
    judge = Judge(labels, names, groups, np.array(counts), metric, catch=catch or {})
    held_out, pool, new = (outputs_for(rng, x, classes, **world) for x in (labels, pool, truth))
    verdict = judge.verdict(held_out, is_balanced=True, pool=pool)
    pool, new = map(verdict.calibration, (pool, new))
    return (
        Claims(judge, verdict, Pool(pool), decide(judge, verdict, Pool(pool), target)),
        new,
        truth,
    )


@pytest.mark.parametrize("overconfidence", [1.0, 1.5])
def test_the_limit_reaches_its_target_on_new_answers(overconfidence):
    rng, right, taken = np.random.default_rng(0), 0, 0
    new = expit(rng.normal(3, 2, 5000))
    for _ in range(30):
        held = expit(rng.normal(3, 2, 100))
        is_right = rng.random(100) < expit(logit(held) / overconfidence)
        if least := Reliability(held, is_right).least_probability(new, 0.95):
            right += expit(logit(new[new >= least]) / overconfidence).sum()
            taken += np.sum(new >= least)
    assert right / taken > 0.95 and taken / 30 / 5000 > (0.5 if overconfidence == 1 else 0.1)
    assert Reliability(held, rng.random(100) < 0.6).least_probability(new, 0.95) is None


@pytest.mark.parametrize("counts", [(6, 60), (24, 576), (6, 30, 30, 34)], ids=str)
@pytest.mark.parametrize("apart", [2.0, 3.5])
def test_no_class_slips_by_more_than_the_target_allows(counts, apart):
    slips, shares = [], []
    for seed in range(12):
        claims, new, truth = fitted(seed, counts, apart=apart)
        is_ok, is_wrong = claims.decision.are_sure(new), claims.decision.answers(new) != truth
        slips.append(np.bincount(truth, is_ok & is_wrong) / np.bincount(truth))
        shares.append(is_ok.mean())
        assert claims.decision.least_probability >= 0.5
    assert np.mean(slips, 0).max() < 0.055 and np.mean(shares) > (0.7 if apart > 3 else 0.1)


def test_balanced_decisions_reach_what_the_ranking_allows():
    reached, best = [], 100 * stats.norm.cdf(3 / np.sqrt(2))
    for seed in range(12):
        claims, new, truth = fitted(seed, (6, 60), "balanced_acc", shrunk=2.5)
        is_right = claims.decision.answers(new) == truth
        reached.append(100 * np.mean(np.bincount(truth, is_right) / np.bincount(truth)))
    assert np.mean(reached) > best - 4


@pytest.mark.parametrize("counts", [(8, 80), (60, 300), (12, 40, 40)], ids=str)
def test_catch_reaches_its_share_with_few_false_alarms(counts):
    caught, alarms = [], []
    for seed in range(20):
        claims, new, truth = fitted(seed, counts, catch={0: 90}, apart=2.0)
        is_said = claims.decision.answers(new) == 0
        caught.append(is_said[truth == 0].mean()), alarms.append(is_said[truth > 0].mean())
    assert 0.87 < np.mean(caught) < 0.95 and np.mean(alarms) < 0.17


def test_the_intervals_of_the_score_and_of_each_recall_hold():
    held = []
    for seed in range(25):
        claims, new, truth = fitted(seed, (4, 8, 20, 60), "balanced_acc", apart=2.0)
        recalls = (
            100 * np.bincount(truth, claims.decision.answers(new) == truth) / np.bincount(truth)
        )
        intervals = [claims.verdict.interval, *(x["recall_interval"] for x in claims.classes())]
        held.append([a <= x <= b for x, (a, b) in zip([recalls.mean(), *recalls], intervals)])
    assert np.mean(held, 0).min() >= 0.9


def test_rates_come_from_random_picks_and_confusions_from_all_the_labels():
    labels = np.r_[[0] * 20, [1] * 2, [1] * 8, [2] * 5]
    said = np.r_[[0] * 20, [1] * 2, [0] * 4, [1] * 4, [2] * 5]
    is_random, counts = np.arange(35) < 22, np.bincount(labels)
    judge = Judge(labels, tuple("abc"), np.arange(35), counts, "balanced_acc", None, is_random)
    verdict, pool = judge.verdict(9.0 * np.eye(3)[said]), Pool(np.zeros((0, 3)))
    a, b, c = Claims(judge, verdict, pool, decide(judge, verdict, pool, 0.95)).classes()
    assert (a["recall"], b["recall"], b["recall_interval"], c["slips"]) == (100, None, None, None)
    assert (b["missed"], b["held_out"], b["taken_for"], c["images"]) == (4, 10, "a", 0)
    assert verdict.score == 100 and verdict.interval[0] < 2 / 3 * 70  # The third class is unknown.


def test_the_pile_steadies_the_accuracy_of_a_few_random_picks():
    errors = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        truth = rng.integers(4, size=800)
        outputs = outputs_for(rng, truth, 4, apart=2.0, shrunk=0)
        hard = 30 + np.diff(np.sort(outputs[30:], 1))[:, -1].argsort()[:70]
        rows = np.r_[:30, hard]
        counts, is_random = np.bincount(truth[rows]), np.arange(100) < 30
        judge = Judge(truth[rows], tuple("abcd"), rows, counts, None, None, is_random)
        verdict = judge.verdict(outputs[rows], is_balanced=True)
        pool = Pool(verdict.calibration(np.delete(outputs, rows, 0)))
        claim = Claims(judge, verdict, pool, decide(judge, verdict, pool, 0.95)).score(verdict)
        true = 100 * np.mean(verdict.calibration(outputs).argmax(1) == truth)
        errors.append((claim.score - true, verdict.score - true))
    ours, plain = np.sqrt(np.square(errors).mean(0))
    assert ours < 0.85 * plain


def test_a_network_that_is_surer_of_its_pool_gets_no_more_ok_answers_there():
    claims, new, truth = fitted(0, (50, 50, 50), apart=2.0, shrunk=0)
    judge, verdict, learnt = claims.judge, claims.verdict, 3 * new
    naive = decide(judge, verdict, Pool(new[:0]), 0.95)
    found = decide(judge, verdict, Pool(learnt, is_learnt=True), 0.95)
    is_right = found.answers(learnt) == truth
    assert is_right[naive.are_sure(learnt)].mean() < 0.94 < is_right[found.are_sure(learnt)].mean()


@pytest.mark.parametrize("count", [12, 100])
def test_a_values_range_holds_95_in_100(count):
    rng, held = np.random.default_rng(0), []
    for _ in range(40):
        labels, errors = rng.normal(size=count), rng.standard_t(6, count + 1000)
        judge = Judge(labels, ("y",), np.arange(count), np.array([count]))
        verdict = judge.verdict((labels + errors[:count])[:, None])
        error = decide(judge, verdict, Pool(np.zeros((0, 1))), 0.95).error
        held.append(np.mean(np.abs(errors[count:]) <= error))
    assert 0.935 < np.mean(held) < 0.975


def test_a_label_is_doubted_by_its_own_classs_standard():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [6, 60])
    outputs = outputs_for(rng, labels, 2, shrunk=3.5) / 2
    assert (outputs[:6].argmax(1) == 1).sum() >= 4
    outputs[-1] = outputs[:6].mean(0) + np.array([1.5, 0])  # A defect that is labelled as good.
    scores, _ = suspicions(outputs, labels, ("defect", "good"), np.arange(66))
    assert (scores[:6] > 0.5).sum() <= 1 and scores[-1] > 0.5


def test_intervals_and_bounds_are_scipys_and_respect_groups():
    theirs = stats.binomtest(7, 9).proportion_ci()
    assert share_interval(7, 9) == pytest.approx((100 * theirs.low, 100 * theirs.high))
    is_hit = np.arange(9) < 7
    assert grouped_interval(is_hit, np.arange(9)) == pytest.approx(share_interval(7, 9))
    together = grouped_interval(is_hit.repeat(10), np.arange(90) // 10)
    assert together == pytest.approx(share_interval(7, 9))
    samples = np.random.default_rng(0).normal(size=(2000, 41))
    reached = [x[-1] >= counted_bound(x[:39], 0.9) for x in samples]
    assert np.mean(reached) == pytest.approx(0.9, abs=0.02)
    assert counted_bound(samples[0, :10], 0.9) is None
