"""Feature distillation, the contrastive term and the adversarial term, against plain formulas."""

import copy
import json

import pytest
import torch
from support import PLAIN, events, ipumae, losses, tensors
from support.small_runs import config_of, refusal, small, small_argv, without_reports  # noqa: F401
from support.weights import close, pixel_values, save_timm, small_dinov2, small_resnet, timm_vit
from torch.nn import functional as F

from ipumae.core.models import build
from ipumae.core.objectives import objective_for
from ipumae.core.objectives.contrast import contrastive_loss
from ipumae.core.objectives.discriminator import Discriminator
from ipumae.core.planning.plan import make_plan
from ipumae.core.training.splits import generated_splits
from ipumae.core.weights import load_weights
from ipumae.util.config.request import read_request
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.data.batches.sampler import Sampler
from ipumae.util.io.run_folder import checkpoints_in


def objective_and_batch(flags):
    argv = f"--config tiny_pretrain --generated_data --batch_size 4 {flags}".split()
    plan = make_plan(read_request("pretrain", argv), "cpu", 1)
    data = generated_splits(plan).data
    objective = objective_for(plan.request)(build(plan.spec), plan, data)
    collater = TrainingCollater(data.train, objective.reader, plan.settings, objective.fields, 4)
    return objective, collater(Sampler(0, 40, 4, 10, range(4)).keys(1))


def nt_xent(embeddings, temperature):
    unit, count = F.normalize(embeddings), len(embeddings)
    logits = (unit @ unit.T / temperature).masked_fill(torch.eye(count).bool(), -torch.inf)
    return F.cross_entropy(logits, torch.arange(count).roll(count // 2))


def test_distillation_is_the_squared_error_to_the_teachers_normalised_tokens(tmp_path):
    teacher = small_dinov2(tmp_path)
    objective, batch = objective_and_batch(f"--teacher {tmp_path} --teacher_size 32")
    spec, student = load_weights(str(tmp_path)).spec, timm_vit(objective.network.spec)
    student.load_state_dict(objective.network.state_dict())
    theirs = teacher(pixel_values(batch["images"], spec)).last_hidden_state
    planes = F.interpolate(
        theirs[:, 1:].mT.unflatten(2, (8, 8)), 4, mode="bilinear", antialias=True
    )
    ours = student.forward_features(pixel_values(batch["images"], objective.network.spec))
    whole = F.mse_loss(objective.extras["whole"](ours[:, 0]), F.layer_norm(theirs[:, 0], [32]))
    places = F.mse_loss(
        objective.extras["places"](ours[:, 1:]), F.layer_norm(planes.flatten(2).mT, [32])
    )
    close(objective(batch), torch.stack([whole + places, whole, places]))


@pytest.mark.parametrize(
    ("student", "teacher"),
    [("cnn", "dinov2"), ("timm:test_resnet", "eva"), ("vit_tiny_patch16", "resnet")],
)
def test_any_student_learns_any_teacher_and_is_then_fine_tuned(student, teacher, data, tmp_path):
    makers = {
        "dinov2": small_dinov2,
        "resnet": small_resnet,
        "eva": lambda x: save_timm(x, qk_norm=True),
    }
    makers[teacher](tmp_path / "teacher")
    shared = ("--data_path", data, *PLAIN, "--num_workers", 0, "--batch_size", 16)
    flags = (
        "--model",
        student,
        "--teacher",
        tmp_path / "teacher",
        "--input_size",
        32,
        "--lr",
        3e-3,
    )
    flags += ("--depth", 1) * student.startswith("vit")
    assert ipumae("pretrain", *shared, *flags, "--epochs", 2, "--output", tmp_path / "run") == 0
    assert losses(tmp_path / "run")[-1] < 0.9 * losses(tmp_path / "run")[0]
    assert ipumae("pretrain", "--config", tmp_path / "run") == 0
    flags = ("--finetune", tmp_path / "run", "--max_steps", 1, "--output", tmp_path / "tuned")
    assert ipumae("finetune", *shared, *flags) == 0


def test_the_contrastive_loss_and_its_gradient_are_nt_xent():
    x = torch.randn(10, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = contrastive_loss(x, 0.3, None), nt_xent(x, 0.3)
    close(ours, theirs, 1e-6)
    close(*(torch.autograd.grad(value, x)[0] for value in (ours, theirs)), 1e-6)


def test_an_mae_rebuilds_and_contrasts_two_different_views():
    objective, batch = objective_and_batch("--contrast_weight 0.25")
    both = {
        name: torch.cat([batch[name], batch[f"more_{name}"][:, 0]]) for name in ("images", "order")
    }
    assert not any(torch.equal(*x.chunk(2)) for x in both.values())
    network, encoded = objective.network, []
    network.blocks[-1].register_forward_hook(lambda *call: encoded.append(call[-1]))
    pixels = network.row_losses()(both).mean()
    own = nt_xent(objective.extras["projector"](network.norm(encoded[0])[:, 1:].mean(1)), 0.2)
    close(objective(batch), torch.stack([pixels + 0.25 * own, pixels, own]), 1e-5)


def test_the_pool_is_stated_stored_and_kept(data, tmp_path, capsys):
    flags = "--contrast_weight 1 --global_batch_size 16 --batch_size 8 --max_steps"
    small("pretrain", data, tmp_path, f"{flags} 1")
    assert "Contrastive pool: 8 images" in capsys.readouterr().out
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert config_of(tmp_path)["contrast_pool"] == plan["contrast_pool"] == 8
    again = small_argv("pretrain", data, tmp_path, f"{flags} 2 --batch_size 4")
    assert "Pass --batch_size 8" in refusal(capsys, *again)


def test_each_side_of_the_game_gets_only_its_own_gradient():
    torch.manual_seed(0)
    judge = Discriminator(6)
    true = torch.randn(3, 5, 6)
    rebuilt = torch.randn(3, 5, 6).requires_grad_()
    first, second, last = copy.deepcopy(judge.layers)
    plain = torch.nn.Sequential(
        first, torch.nn.LeakyReLU(0.2), second, torch.nn.LeakyReLU(0.2), last
    )
    fooled = (plain(rebuilt) - 1).square().mean()
    own = ((plain(true) - 1).square().mean() + plain(rebuilt).square().mean()) / 2
    found = judge(true, rebuilt)
    close(torch.stack(found), torch.stack([fooled, own]), 1e-6)
    sum(found).backward()
    close(rebuilt.grad, torch.autograd.grad(fooled, rebuilt)[0], 1e-6)
    close(judge.layers[0].weight.grad, torch.autograd.grad(own, first.weight)[0], 1e-6)


def test_the_discriminator_has_its_own_optimizer_and_schedule(data, tmp_path):
    flags = "--adversarial_weight 0.5 --opt sgd --lr 0 --discriminator_lr 3e-3 --warmup_steps 0"
    records = events(small("pretrain", data, tmp_path, flags))
    assert records[-1]["loss_discriminator"] < 0.5 * records[0]["loss_discriminator"]
    assert records[0]["loss"] == pytest.approx(
        records[0]["loss_pixels"] + 0.5 * records[0]["loss_adversarial"]
    )
    stored = tensors(checkpoints_in(tmp_path)[-1])
    assert "state/trainer/optimizer/extras.discriminator.layers.0.weight/exp_avg_sq" in stored
    assert "state/trainer/optimizer/cls_token/momentum_buffer" in stored
