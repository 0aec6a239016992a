"""An objective that the source does not know trains on every backend."""

# ruff: noqa: F811  (fixtures are imported by name)

import pytest
import torch
from support import events, losses, tensors
from support.agreement import assert_identical, needs_fsdp, needs_pipelining
from support.ipu import poptorch, small  # noqa: F401
from support.processes import Job, commands

from ipumae.core import objectives
from ipumae.core.backends.optimizers import OptimizerSpec
from ipumae.core.models.program import ending_in
from ipumae.util.data.batches.batch_fields import Field
from ipumae.util.io.run_folder import checkpoints_in

FLAGS = "--global_batch_size 16 --epochs 3 --lr 1e-2 --opt_eps 1e-6"


class Quarter(Field):
    """Which quarter of the data set an image lies in, which here is its class."""

    def fill(self, rows, keys, samples):
        rows[:] = samples[:, None] // 16 == range(4)


class GuessTheQuarter(objectives.Objective):
    """With a field, a module, a term and an optimizer of its own, and no use for the decoder."""

    terms = ("loss", "loss_largest")

    @staticmethod
    def applies(request):
        return request.task == "pretrain"

    def __init__(self, network, plan, data):
        super().__init__(network, plan, data)
        self.fields["quarter"] = Quarter(4)
        self.extras["guess"] = torch.nn.Linear(network.width, 4)
        self.run(ending_in(network.feature_segments("mean"), self.loss, ["extras"], ["quarter"]))

    def loss(self, features, batch):
        errors = (self.extras["guess"](features) - batch["quarter"]).square()
        return torch.stack([errors.mean(), errors.amax(1).mean()])

    def optimizers(self):
        s, own = self.plan.settings, ["extras.guess.weight", "extras.guess.bias"]
        others = [name for name in self.trainable() if name not in own]
        return [OptimizerSpec(s, others), OptimizerSpec(s, own, schedule=lambda step: 0.01 / step)]


def with_it(*argvs):
    objectives.OBJECTIVES.insert(0, GuessTheQuarter)
    try:
        return commands(*argvs)
    finally:
        objectives.OBJECTIVES.remove(GuessTheQuarter)


def argv(data, folder, flags=""):
    return small("pretrain", data, folder, f"{FLAGS} {flags}")


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert with_it(argv(data, folder)) == 0
    return folder


def test_it_learns_resumes_and_publishes_an_ordinary_model(data, alone, tmp_path):
    assert losses(alone)[-1] < 0.5 * losses(alone)[0]
    assert all(record["loss_largest"] > record["loss"] for record in events(alone))
    assert with_it(argv(data, tmp_path, "--max_steps 5"), argv(data, tmp_path)) == 0
    assert_identical(tmp_path, alone)
    assert not any("guess" in name for name in tensors(alone))
    stored = tensors(checkpoints_in(alone)[-1])
    assert "state/trainer/optimizer/extras.guess.weight/exp_avg" in stored
    assert not any("optimizer/decoder" in name for name in stored)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--rts",
        pytest.param("--fsdp", marks=needs_fsdp),
        pytest.param("--pipeline_ranks 2", marks=needs_pipelining),
    ],
)
def test_on_two_ranks(flags, data, alone, tmp_path):
    Job(2, with_it, argv(data, tmp_path, f"--batch_size 4 {flags}")).succeed()
    assert losses(tmp_path) == pytest.approx(losses(alone), abs=1e-4)


def test_on_the_ipu(poptorch, data, alone, tmp_path):
    whole = argv(data, tmp_path, "--device ipu --ipus 2 --batch_size 2 --replica 2")
    assert with_it([*whole, "--max_steps", "5"], whole) == 0
    assert losses(tmp_path) == pytest.approx(losses(alone), abs=1e-4)
