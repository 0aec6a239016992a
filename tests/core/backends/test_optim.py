"""Optimizers, parameter groups, freezing and schedules."""

import json
import math

import pytest
import timm
import timm.optim
import torch
from support.weights import small_spec

from ipumae.core.backends import optimizers as optim
from ipumae.core.backends.native.updater import load_named_state, named_state
from ipumae.core.models import build
from ipumae.core.models.freezing import freeze
from ipumae.util.config import rules
from ipumae.util.config.optimizers import OPTIMIZERS, beta_count, options_of
from ipumae.util.config.request import read_request
from ipumae.util.config.schedule import Schedule, updates_per_epoch
from ipumae.util.config.settings import Settings
from ipumae.util.errors import UserError

SPEC = small_spec(patch_size=8, embed_dim=8, depth=3, num_heads=2, classes=("a", "b"))
_rng = torch.Generator().manual_seed(0)
START = {
    "head.weight": torch.randn(8, 16, generator=_rng),
    "head.bias": torch.randn(8, generator=_rng),
}


def copies(values=START):
    return {name: torch.nn.Parameter(value.detach().clone()) for name, value in values.items()}


def ours(parameters, **options):
    s = Settings(**{"lr": 0.01, **options})
    return optim.native_optimizer(
        optim.OptimizerSpec(s, list(parameters)).groups(parameters), s, fused=False
    )


def descend(parameters, optimizer, steps=range(7)):
    for step in steps:
        noise = torch.Generator().manual_seed(step)
        for p in parameters.values():
            p.grad = p.detach() + 0.1 * torch.randn(p.shape, generator=noise)
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in parameters.values()])


def end_of(**options):
    parameters = copies()
    return descend(parameters, ours(parameters, **options))


@pytest.mark.parametrize(
    ("options", "cls", "arguments"),
    [
        ({"opt": "adamw"}, torch.optim.AdamW, {}),
        ({"opt": "adam", "betas": (0.8, 0.9)}, torch.optim.Adam, {"betas": (0.8, 0.9)}),
        ({"opt": "sgd"}, torch.optim.SGD, {"momentum": 0.9}),
        ({"opt": "sgd", "momentum": 0.0}, torch.optim.SGD, {}),
        ({"opt": "sgd", "nesterov": True}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ({"opt": "rmsprop", "opt_eps": 0.1}, torch.optim.RMSprop, {"momentum": 0.9, "eps": 0.1}),
        ({"opt": "adadelta"}, torch.optim.Adadelta, {}),
        ({"opt": "lamb"}, timm.optim.Lamb, {"max_grad_norm": None}),
        ({"opt": "lars"}, timm.optim.Lars, {"momentum": 0.9}),
        ({"opt": "lion"}, timm.optim.Lion, {}),
        ({"opt": "nesterov"}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_named_optimizer_is_its_class(options, cls, arguments):
    p = copies()
    groups = [{"params": [p["head.weight"]]}, {"params": [p["head.bias"]], "weight_decay": 0.0}]
    theirs = descend(p, cls(groups, lr=0.01, weight_decay=0.05, **arguments))
    assert torch.equal(end_of(**options), theirs)


def test_lars_keeps_its_trust_ratio_for_matrices_without_weight_decay():
    p = copies()
    optimizer = ours(p, opt="lars", lr=2.0, weight_decay=0.0)
    for parameter in p.values():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    moved = (p["head.weight"] - START["head.weight"]).norm() / START["head.weight"].norm()
    assert moved.item() == pytest.approx(2.0 * 0.001, rel=1e-3)
    torch.testing.assert_close(p["head.bias"].detach(), START["head.bias"] - 2.0)


@pytest.mark.filterwarnings("ignore")
def test_every_listed_optimizer_trains_resumes_and_heeds_its_options():
    before, unbuilt = torch.cat([v.flatten() for v in START.values()]), []
    for name in sorted(OPTIMIZERS.keys() & set(timm.optim.list_optimizers())):
        try:
            straight = end_of(opt=name)
        except UserError:
            unbuilt.append(name)
            continue
        assert straight.norm() < before.norm(), name

        first = copies()
        optimizer = ours(first, opt=name)
        descend(first, optimizer, range(3))
        state, second = named_state(optimizer, first), copies(first)
        optimizer = ours(second, opt=name)
        load_named_state(optimizer, second, state.tensors, json.loads(json.dumps(state.facts)))
        assert torch.equal(descend(second, optimizer, range(3, 7)), straight), name

        other = {"betas": (0.5,) * beta_count(name), "opt_eps": 0.5, "momentum": 0.5}
        for option in options_of(name):
            changed = end_of(opt=name, **{option: other.get(option, True)})
            assert not torch.equal(changed, straight), (name, option)
    assert unbuilt in ([], ["radamw"])  # torch 2.0's RAdam has no decoupled decay.


def settled(flags):
    return rules.consistent(read_request("pretrain", flags.split()))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adan"])
def test_the_recipes_betas_are_set_aside_where_they_do_not_fit(name):
    request = settled(f"--opt {name}")
    assert (request.settings.betas, request.set_aside) == (None, ("betas 0.9 0.95",))
    assert settled("--opt nadamw").settings.betas == (0.9, 0.95)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--opt adamww", "Did you mean adamw"),
        ("--opt adahessian", "second derivatives"),
        ("--opt kron", "cannot restore"),
        ("--opt fusedlamb", "apex"),
        ("--opt bnbadam8bit", "quantised"),
        ("--opt adan --betas 0.9 0.9", "takes 3"),
        ("--betas 0.9 0.9 0.9", "takes 2"),
        ("--opt lion --eps 1e-6", "no such option"),
        ("--momentum 0.5", "no such option"),
    ],
)
def test_an_optimizer_is_never_swapped_or_half_obeyed(flags, words):
    with pytest.raises(UserError, match=words):
        settled(flags)


def test_groups_and_layer_decay_are_timms():
    def by_name(network, groups):
        names = {id(p): name for name, p in network.named_parameters()}
        return {
            names[id(p)]: (round(g["lr_scale"], 9), g["weight_decay"])
            for g in groups
            for p in g["params"]
        }

    twin = timm.models.VisionTransformer(16, 8, 3, 2, "avg", 8, 3, 2)
    theirs = timm.optim.param_groups_layer_decay(
        twin, 0.05, twin.no_weight_decay(), layer_decay=0.65
    )
    network = build(SPEC)
    held = dict(network.named_parameters())
    declared = optim.OptimizerSpec(Settings(layer_decay=0.65), list(held), network.layer_groups())
    groups = declared.groups(held)
    assert by_name(network, groups) == by_name(twin, theirs)

    optimizer = optim.native_optimizer(groups, Settings(), fused=False)
    declared.set_rate(optimizer.param_groups, 2.0, 1)
    rates = sorted({group["lr"] for group in optimizer.param_groups})
    assert rates == pytest.approx([2 * 0.65**n for n in (4, 3, 2, 1, 0)])


def test_freezing_by_pattern_and_by_blocks():
    def trained(**options):
        network = build(SPEC)
        freeze(network, Settings(**options))
        names = [name for name, p in network.named_parameters() if p.requires_grad]
        return {name[:8] if name.startswith("blocks") else name.split(".")[0] for name in names}

    assert trained(freeze_blocks=2) == {"blocks.2", "fc_norm", "head"}
    assert trained(freeze=("blocks.[01]", "*_embed", "cls*")) == {"blocks.2", "fc_norm", "head"}
    assert trained(linear_probe=True) == {"head"}
    with pytest.raises(UserError, match="matches no parameter"):
        trained(freeze=("blocks.7",))
    with pytest.raises(UserError, match="nothing to train"):
        trained(freeze=("*",))


def rates(**options):
    schedule = Schedule.of(Settings(**{"epochs": 5, "lr": 1.0, **options}), 4)
    return [schedule.rate(step) for step in range(1, 21)]


@pytest.mark.parametrize(
    ("options", "after_warmup"),
    [
        ({"min_lr": 0.1}, lambda t: 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 4) / 16))),
        ({"sched": "linear", "min_lr": 0.2}, lambda t: 1 - 0.8 * (t - 4) / 16),
        ({"sched": "constant"}, lambda t: 1),
        (
            {"sched": "step", "decay_epochs": 2, "decay_rate": 0.5, "min_lr": 0.3},
            lambda t: 1 if t < 8 else 0.5 if t < 16 else 0.3,
        ),
    ],
)
def test_schedules_are_their_formulas(options, after_warmup):
    expected = [0.2, 0.4, 0.6, 0.8, *map(after_warmup, range(4, 20))]
    assert rates(warmup_epochs=1, warmup_lr=0.2, **options) == pytest.approx(expected)
    assert rates(warmup_steps=4, warmup_lr=0.2, **options) == pytest.approx(expected)


def test_a_rate_is_held_for_whole_device_iterations():
    assert rates(optimizer_step=3, device_iterations=2) == [rates()[n // 4 * 4] for n in range(20)]


@pytest.mark.parametrize(
    ("images", "options", "updates"),
    [(64, {}, 4), (65, {}, 5), (3, {}, 1), (64, {"crops_per_image": 3}, 12)]
    + [(160, {"epoch_fraction": 0.3}, 3)],
)
def test_an_epoch_is_whole_updates(images, options, updates):
    assert updates_per_epoch(Settings(**options), images, 16) == updates
