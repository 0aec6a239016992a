"""The criteria against torch, timm and worked examples."""

import math

import pytest
import torch
from torch.nn import functional as F

from ipumae.core.models.losses import Criterion, class_weights
from ipumae.util.config.settings import LossSettings

ROWS, CLASSES = 6, 5
_rng = torch.Generator().manual_seed(0)
LOGITS, TAUGHT = 2 * torch.randn(2, ROWS, CLASSES, generator=_rng)
WEIGHTS = 0.5 + torch.rand(CLASSES, generator=_rng)
LABELS = torch.tensor([0, 1, 2, 3, 1, 0])
ONE_HOT = F.one_hot(LABELS, CLASSES).float()
MIXED = 0.7 * ONE_HOT + 0.3 * ONE_HOT.flip(0)
MANY_HOT = (torch.rand(ROWS, CLASSES, generator=_rng) < 0.4).float()
ALL = torch.ones(ROWS, CLASSES)


def terms(target, logits=LOGITS, allowed=None, weights=None, multi=False, teacher=False, **options):
    s = LossSettings(**{"loss": "ce", "smoothing": 0.0, **options})
    weights = torch.ones(logits.shape[1]) if weights is None else weights
    batch = {"teacher": TAUGHT, "target": target}
    if allowed is not None:
        batch["allowed"] = allowed
    criterion = Criterion(s, weights, multi, teacher)
    return dict(zip(criterion.terms, criterion(logits, batch)))


def loss(*arguments, **options):
    return terms(*arguments, **options)["loss"]


def same(ours, theirs):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("target", [ONE_HOT, MIXED])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_cross_entropy_and_its_gradient_are_torchs(target, smoothing, weights):
    logits = LOGITS.clone().requires_grad_()
    ours = loss(target, logits, weights=weights, smoothing=smoothing)
    theirs = F.cross_entropy(logits, target, weights, label_smoothing=smoothing)
    same(ours, theirs)
    same(*(torch.autograd.grad(value, logits)[0] for value in (ours, theirs)))


def test_smoothing_soft_targets_and_single_label_bce_are_timms():
    from timm import loss as timm

    same(loss(ONE_HOT, smoothing=0.2), timm.LabelSmoothingCrossEntropy(0.2)(LOGITS, LABELS))
    same(loss(MIXED), timm.SoftTargetCrossEntropy()(LOGITS, MIXED))
    binary = loss(ONE_HOT, allowed=ALL, loss="bce", smoothing=0.2)
    same(binary, timm.BinaryCrossEntropy(0.2)(LOGITS, LABELS))


def test_class_weights_apply_to_each_part_of_a_mixed_target():
    mixed = loss(torch.tensor([[0.75, 0.25]]), torch.zeros(1, 2), weights=torch.tensor([1.0, 9.0]))
    same(mixed, (0.75 * 1 + 0.25 * 9) * math.log(2))


def test_an_ignored_row_adds_nothing_but_counts_among_the_rows():
    labels, target, allowed = LABELS.clone(), ONE_HOT.clone(), ALL.clone()
    labels[2], target[2], allowed[2] = -100, 0, 0
    theirs = F.cross_entropy(LOGITS, labels, WEIGHTS, reduction="sum", label_smoothing=0.1) / ROWS
    same(loss(target, weights=WEIGHTS, smoothing=0.1), theirs)
    for kind in ("ce", "baikal", "bce"):
        logits = LOGITS.clone().requires_grad_()
        loss(target, logits, allowed, loss=kind, smoothing=0.1).backward()
        assert logits.grad.any(1).tolist() == [row != 2 for row in range(ROWS)]


@pytest.mark.parametrize("kind", ["ce", "baikal"])
def test_an_excluded_class_is_as_if_it_did_not_exist(kind):
    allowed = ALL.clone()
    allowed[:, -1] = 0
    masked = loss(MIXED, allowed=allowed, loss=kind, smoothing=0.1)
    same(masked, loss(MIXED[:, :-1], LOGITS[:, :-1], loss=kind, smoothing=0.1))


def test_multi_label_bce_is_torchs_with_positive_weights_and_exclusions():
    allowed = ALL.clone()
    allowed[0, 1] = allowed[3] = 0
    target = MANY_HOT * allowed
    ours = loss(target, allowed=allowed, weights=WEIGHTS, multi=True, loss="bce", smoothing=0.1)
    smoothed = 0.9 * target + 0.05
    same(ours, F.binary_cross_entropy_with_logits(LOGITS, smoothed, allowed, pos_weight=WEIGHTS))


def test_baikal_is_the_papers_formula_and_stays_finite():
    logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[1.0, 0.0]])
    same(loss(target, logits, loss="baikal"), -(math.log(0.8) - 1 / 0.8 + math.log(0.2)) / 2)
    p = LOGITS.softmax(-1)
    same(loss(MIXED, loss="baikal"), -(p.log() - MIXED / p).mean())
    assert loss(target, torch.tensor([[-500.0, 500.0]]), loss="baikal").isfinite()


def test_soft_distillation_is_the_scaled_divergence():
    ours = terms(ONE_HOT, teacher=True, distill_alpha=0.3, distill_temperature=2.0)
    student, teacher = (LOGITS / 2).log_softmax(-1), (TAUGHT / 2).softmax(-1)
    taught, own = 4 * F.kl_div(student, teacher, reduction="batchmean"), loss(ONE_HOT)
    same(ours["loss_distill"], taught)
    same(ours["loss_ce"], own)
    same(ours["loss"], 0.7 * own + 0.3 * taught)


def test_hard_distillation_learns_the_teachers_top_allowed_class():
    options = {"teacher": True, "distill_type": "hard", "distill_alpha": 1.0}
    same(loss(ONE_HOT, **options), F.cross_entropy(LOGITS, TAUGHT.argmax(1)))
    allowed = ALL.clone()
    allowed[:, 3:] = 0
    theirs = F.cross_entropy(LOGITS[:, :3], TAUGHT[:, :3].argmax(1))
    same(loss(ONE_HOT * allowed, allowed=allowed, **options), theirs)


@pytest.mark.parametrize(
    ("kind", "ratio"),
    [("none", 1), ("linear", 9), ("sqrt", 3), ("log", math.log(11) / math.log(1 + 10 / 9))],
)
def test_class_weights_follow_rarity_and_average_one(kind, ratio):
    common, rare = class_weights([90, 10], 100, kind, binary=False).tolist()
    assert rare / common == pytest.approx(ratio)
    assert 0.9 * common + 0.1 * rare == pytest.approx(1)


def test_binary_weights_are_negatives_over_positives_even_for_an_empty_class():
    same(class_weights([80, 10, 0], 100, "linear", binary=True), [0.25, 9.0, 100.0])
