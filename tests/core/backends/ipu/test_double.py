"""The PopTorch double refuses what PopTorch refuses, and bites where it bites.

With POPTORCH_UNDER_TEST=installed, the same expectations run against the importable `poptorch`.
"""

import copy
import gc
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT
from torch import nn
from torch.testing import assert_close

DOUBLES = ROOT / "tests" / "doubles"
INSTALLED = os.environ.get("POPTORCH_UNDER_TEST") == "installed"
poptorch = None


@pytest.fixture(scope="module", autouse=True)
def _imported():
    """Other modules must not find the double by accident: `--device auto` would choose it."""
    global poptorch

    def unload():
        names = [name for name in sys.modules if name.split(".")[0] in ("poptorch", "popdist")]
        return {name: sys.modules.pop(name) for name in names}

    with pytest.MonkeyPatch.context() as patch:
        before = unload()
        if not INSTALLED:
            patch.syspath_prepend(DOUBLES)
        poptorch = importlib.import_module("poptorch")
        yield
        unload()
        sys.modules.update(before)


class Net(nn.Module):
    """A layer for each IPU in `ipus`, and a squared error."""

    def __init__(self, *ipus, names=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in ipus or (0, 0))
        for index, ipu in enumerate(ipus):
            poptorch.BeginBlock(self.layers[index], (names or "abcdefgh")[index], ipu)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return poptorch.identity_loss((x.float() - 0.3).square(), "mean")


class Custom(Net):
    def __init__(self, function, *ipus):
        super().__init__(*ipus)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def rows(count, seed=0):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))


def options(accumulation=1, iterations=1, replicas=1, **calls):
    made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    made.showCompilationProgressBar(False).Training.gradientAccumulation(accumulation)
    made.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    for name, argument in calls.items():
        getattr(made, name)(argument)
    return made


def trainer(model=None, chosen=None, kind="AdamW", **settings):
    model = model or Net()
    optimizer = getattr(poptorch.optim, kind)(model.parameters(), **{"lr": 0.1, **settings})
    return poptorch.trainingModel(model, chosen or options(), optimizer), optimizer


def weights(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def last():
    return poptorch.device.compiled[-1]


# Names, arguments and options


def test_unknown_names_and_arguments():
    with pytest.raises(AttributeError):
        poptorch.Options().gradientAccumulation(2)
    with pytest.raises(AttributeError):
        poptorch.optim.LARS  # noqa: B018
    with pytest.raises(TypeError):
        poptorch.Options().deviceIterations(count=2)
    with pytest.raises(TypeError):
        poptorch.identity_loss(torch.ones(1))
    with pytest.raises(TypeError, match="max_grad_norm"):
        trainer(kind="LAMB", max_grad_norm=1.0)
    with pytest.raises(AssertionError, match="Unexpected type"):
        poptorch.Options().deviceIterations(2.0)
    with pytest.raises(AssertionError, match="pair"):
        trainer(betas=[0.9, 0.95])
    misspelt = options()
    misspelt._Popart.set("enableStableNorms", True)
    with pytest.raises(poptorch.Error, match="enableStableNorms"):
        trainer(chosen=misspelt)[0].compile(rows(1))


@pytest.mark.parametrize("use", ["loader", "training", "inference"])
def test_options_freeze_when_used(use):
    chosen = options()
    {
        "loader": lambda: poptorch.DataLoader(chosen, range(4)),
        "training": lambda: trainer(chosen=chosen),
        "inference": lambda: poptorch.inferenceModel(Net(), chosen),
    }[use]()
    for change in (
        lambda o: o.deviceIterations(2),
        lambda o: o.Training.gradientAccumulation(2),
        lambda o: o.Precision.enableStochasticRounding(True),
    ):
        with pytest.raises(AttributeError, match="frozen"):
            change(chosen)
        change(chosen.clone())


def test_options_reach_outside(monkeypatch):
    poptorch.Options().randomSeed(1234)
    assert torch.initial_seed() == 1234
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    chosen = options()
    assert (chosen.Distributed.processId, chosen.Distributed.numProcesses) == (1, 2)
    with pytest.raises(poptorch.Error, match="poprun"):
        trainer(chosen=chosen.clone())[0].compile(rows(1))
    chosen.Distributed.disable()
    assert trainer(chosen=chosen)[0](rows(1)) > 0


# The graph


def test_inputs_are_fixed_when_compiled():
    model, _ = trainer(chosen=options(accumulation=2))
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        model(rows(3))
    model(rows(4))
    for changed in (rows(2), rows(4).double()):
        with pytest.raises(poptorch.Error, match="mismatch"):
            model(changed)


def test_python_runs_only_while_compiling():
    net = Custom(lambda self, x: x * self.factor)
    net.factor = 2
    model = poptorch.inferenceModel(net, options())
    model.compile(rows(2))
    net.factor = 3
    assert_close(model(rows(2, seed=1)), rows(2, seed=1) * 2)
    with pytest.raises(poptorch.Error, match="static graph"):
        poptorch.inferenceModel(Custom(lambda self, x: x * x.sum().item()), options())(rows(2))


def test_exactly_one_final_loss():
    def loss(x):
        return poptorch.identity_loss(x, "mean")

    def compiles(function):
        trainer(Custom(lambda self, x: function(self.layers[0](x))))[0].compile(rows(2))

    with pytest.raises(poptorch.Error, match="find a loss"):
        compiles(torch.mean)
    with pytest.raises(poptorch.Error, match="Multiple independent"):
        compiles(lambda y: (loss(y), loss(y * y)))
    with pytest.raises(poptorch.Error, match="Multiple independent"):
        compiles(lambda y: (loss(y), nn.functional.mse_loss(y, y * 2)))
    compiles(lambda y: loss(loss(y) + loss(y * y)))


def test_pipeline_needs_enough_micro_batches():
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation.*\(7\)"):
        trainer(Net(0, 1, 0, 1), options(6))[0].compile(rows(6))
    trainer(Net(0, 1, 0, 1), options(7))[0].compile(rows(7))
    assert last().blocks == [(1, 0), (2, 1), (3, 0), (4, 1)]
    trainer(Net(0, 0, 1, 1), options(3))[0].compile(rows(3))
    sharded = poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement)
    trainer(Net(0, 1, 0, 1), options(setExecutionStrategy=sharded))[0].compile(rows(1))
    with pytest.raises(poptorch.Error, match=r"deviceIterations.*\(2\)"):
        poptorch.inferenceModel(Net(0, 1), options()).compile(rows(1))
    with pytest.raises(poptorch.Error, match="gradientAccumulation"):
        poptorch.inferenceModel(Net(), options(2))


def test_stage_ids_must_rise():
    by_ipu = options(7, setExecutionStrategy=poptorch.PipelinedExecution())
    for net, chosen in ((Net(0, 1, 0, 1), by_ipu), (Net(0, 1, 0, 1, names="abab"), options(7))):
        with pytest.raises(poptorch.Error, match="must rise"):
            trainer(net, chosen)[0].compile(rows(7))
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(Net(0).layers[0], "again", 1)


def test_a_variable_lives_on_one_ipu():
    def tied(self, x):
        x = self.layers[1](self.layers[0](x)) + self.layers[0].bias
        return poptorch.identity_loss(x, "sum")

    with pytest.raises(poptorch.Error, match=r"layers\.0\.bias"):
        trainer(Custom(tied, 0, 1), options(3))[0].compile(rows(3))


@pytest.mark.parametrize("detached", [False, True])
def test_a_frozen_weight_travels_from_ipu_0_unless_it_is_detached(detached):
    def scaled(self, x):
        x = self.layers[1](self.layers[0](x))
        return poptorch.identity_loss(x * (self.scale.detach() if detached else self.scale), "sum")

    net = Custom(scaled, 0, 1)
    net.scale = nn.Parameter(torch.ones(1), requires_grad=False)
    trainer(net, options(3))[0].compile(rows(3))
    assert last().travelling == (set() if detached else {"scale"})


def test_the_cache_does_not_see_a_constants_value(tmp_path):
    def result(factor):
        net = Custom(
            lambda self, x: poptorch.identity_loss(self.layers[0].bias * 0 + factor, "mean")
        )
        return trainer(net, options(enableExecutableCaching=str(tmp_path)))[0](rows(1)).item()

    assert (result(1.5), result(2.5)) == (1.5, 1.5)


def test_buffers_are_per_replica_and_need_leave_to_change():
    def build():
        net = Custom(lambda self, x: poptorch.identity_loss(self.norm(x), "sum"))
        net.norm = nn.BatchNorm1d(3)
        return net

    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        trainer(build(), options(replicas=2))[0].compile(rows(8))
    net = build()
    trainer(net, options(replicas=2, broadcastBuffers=False))[0](rows(8))
    assert_close(net.state_dict()["norm.running_mean"], 0.1 * rows(8)[:4].mean(0))


def test_output_modes_and_row_order():
    def outputs(mode):
        def echo(self, x):
            loss = poptorch.identity_loss(self.layers[0].bias, "sum")
            return loss, poptorch.recomputationCheckpoint(x), x.sum()

        chosen = options(accumulation=2, iterations=2, replicas=2)
        if mode is not None:
            chosen.outputMode(mode)
        _, vector, scalar = trainer(Custom(echo), chosen)[0](torch.arange(16))
        assert vector.dtype == torch.int32 and last().checkpoints == 1
        return vector.tolist(), scalar.tolist()

    assert outputs(None) == ([12, 13, 14, 15], [25, 29])
    assert outputs(poptorch.OutputMode.Sum) == ([24, 28, 32, 36], [52, 68])
    assert outputs(poptorch.OutputMode.All) == (list(range(16)), list(range(1, 30, 4)))
    assert trainer()[0](rows(2)).shape == ()


# Updates


def reference(name):
    if name.startswith("timm."):
        return getattr(importlib.import_module("timm.optim"), name[5:])
    return getattr(torch.optim, name)


@pytest.mark.parametrize(
    ("kind", "other", "both", "ours", "theirs"),
    [
        ("SGD", "SGD", {}, {}, {}),
        ("SGD", "SGD", {"momentum": 0.9, "nesterov": True}, {"loss_scaling": 8.0}, {}),
        ("Adam", "Adam", {}, {}, {}),
        ("AdamW", "AdamW", {"betas": (0.9, 0.95)}, {"loss_scaling": 8.0}, {}),
        ("AdamW", "AdamW", {"eps": 0.01}, {"max_grad_norm": 0.05}, {}),
        ("RMSprop", "RMSprop", {"momentum": 0.9, "centered": True}, {}, {}),
        (
            "RMSprop",
            "timm.RMSpropTF",
            {"momentum": 0.9, "alpha": 0.9, "eps": 0.01},
            {"use_tf_variant": True},
            {},
        ),
        ("LAMB", "timm.Lamb", {"eps": 1e-6}, {}, {"max_grad_norm": None}),
    ],
)
def test_updates_match_torch_and_timm(kind, other, both, ours, theirs):
    both = {"lr": 0.01, "weight_decay": 0.1, **both}
    net, twin = Net(0, 1), Net(0, 1)
    model, _ = trainer(net, options(3, iterations=2, replicas=2), kind, **both, **ours)
    optimizer = reference(other)(twin.parameters(), **both, **theirs)
    for seed in range(3):
        model(rows(24, seed))
        for batch in rows(24, seed).chunk(2):
            optimizer.zero_grad()
            twin(batch).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), ours.get("max_grad_norm", 1e9))
            optimizer.step()
    assert_close(weights(net), weights(twin), atol=1e-5, rtol=0)


def test_sum_reduction_and_sgd_clipping():
    def movement(reduction="Mean", **settings):
        chosen = options(4)
        chosen.Training.accumulationAndReplicationReductionType(poptorch.ReductionType[reduction])
        model, _ = trainer(None, chosen, "SGD", lr=1.0, **settings)
        model(rows(4))
        return (weights(model) - weights(Net())).norm().item()

    assert movement("Sum") == pytest.approx(4 * movement(), rel=1e-4)
    # PopART clips SGD's step before it takes out the loss scale and the mean's divisor.
    assert movement(max_grad_norm=0.1) == pytest.approx(0.1 / 4, rel=1e-4)
    scaled = movement(max_grad_norm=0.1, momentum=0.9, loss_scaling=10.0)
    assert scaled == pytest.approx(0.1 / 10, rel=1e-4)


def test_only_requires_grad_freezes_a_weight():
    net = Net()
    net.layers[0].weight.requires_grad_(False)
    optimizer = poptorch.optim.SGD(net.layers[1].parameters(), lr=0.1)
    model = poptorch.trainingModel(net, options(), optimizer)
    model(rows(2))
    assert torch.equal(net.layers[0].weight, Net().layers[0].weight)
    assert not torch.equal(net.layers[0].bias, Net().layers[0].bias)


def test_rate_changes_only_on_set_optimizer():
    model, optimizer = trainer(lr=0.0)
    model.compile(rows(2))
    optimizer.param_groups[0]["lr"] = 0.1
    model(rows(2))
    assert torch.equal(weights(model), weights(Net()))
    model.setOptimizer(optimizer)
    model.setOptimizer(optimizer)
    assert last().programs.count("OptimizerFromHost") == 2  # One on attaching.
    model(rows(2))
    assert not torch.equal(weights(model), weights(Net()))


def test_a_rate_given_only_in_a_group_is_constant():
    def compiled(rate):
        net = Net()
        optimizer = poptorch.optim.AdamW([{"params": net.parameters(), "lr": rate}])
        model = poptorch.trainingModel(net, options(), optimizer)
        model.compile(rows(2))
        return model, optimizer

    with pytest.raises(poptorch.Error, match="zero learning rate"):
        compiled(0.0)
    model, optimizer = compiled(0.1)
    optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(poptorch.Error, match="constant"):
        model.setOptimizer(optimizer)


def test_weights_are_stale_until_read_back():
    net = Net()
    view = net.layers[0].bias.detach()
    before = view.clone()
    model, _ = trainer(net)
    model(rows(2))
    model(rows(2))
    assert torch.equal(view, before)
    reads = last().programs.count("WeightsToHost")
    assert net.layers[1].weight.shape == (3, 3)
    assert last().programs.count("WeightsToHost") == reads + 1
    assert not torch.equal(view, before)
    assert {type(tensor) for tensor in net.state_dict().values()} == {torch.Tensor}


def test_host_edits_reach_the_device_only_when_copied():
    net = Net()
    model = poptorch.inferenceModel(net, options())
    first = model(rows(2))
    nn.init.zeros_(net.layers[1].weight)
    assert model(rows(2)) == first
    model.copyWeightsToDevice()
    assert_close(model(rows(2)), net(rows(2)))
    model.load_state_dict(Net().state_dict())
    assert model(rows(2)) == first


@pytest.mark.parametrize("when", ["before compiling", "attached", "detached"])
def test_saved_moments_resume_and_the_saved_rate_does_not_return(when):
    straight, optimizer = trainer()
    straight(rows(2))
    state, saved = copy.deepcopy((straight.state_dict(), optimizer.state_dict()))
    assert saved["state"] == {} and saved["ipu_state"]["Step___layers.0.bias"] == 1
    assert saved["ipu_state"]["Accl2___layers.0.weight"].shape == (3, 3)
    assert saved["ipu_param"]["learningRate___specific___layers.0.bias"] == pytest.approx(0.1)
    optimizer.param_groups[0]["lr"] = 0.02
    straight.setOptimizer(optimizer)
    straight(rows(2, seed=1))

    resumed, optimizer = trainer(lr=0.5)
    if when != "before compiling":
        resumed.compile(rows(2))
    if when == "detached":
        resumed.detachFromDevice()
    resumed.load_state_dict(state)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.1
    optimizer.param_groups[0]["lr"] = 0.02
    resumed.setOptimizer(optimizer)
    resumed(rows(2, seed=1))
    assert torch.equal(weights(resumed), weights(straight))
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(torch.optim.AdamW(Net().parameters()).state_dict())


def test_a_bad_gradient_poisons_the_weights():
    model, _ = trainer()
    model(rows(2) * float("nan"))
    assert model(rows(2)).isnan() and weights(model).isnan().all()


def test_half_models_run():
    net = Net().half()
    model, optimizer = trainer(net, first_order_momentum_accum_type=torch.half, loss_scaling=8.0)
    loss = model(rows(4).half())
    assert_close(loss, Net()(rows(4)).detach(), atol=1e-3, rtol=0)
    assert weights(net).dtype == torch.half and model(rows(4).half()) < loss
    assert optimizer.state_dict()["ipu_state"]["Accl1___layers.0.bias"].dtype == torch.half


def test_automatic_loss_scaling_needs_half():
    chosen = options()
    chosen.Training.setAutomaticLossScaling(True)
    with pytest.raises(poptorch.Error, match="fp16"):
        trainer(Net(), chosen)[0].compile(rows(2))
    model, optimizer = trainer(Net().half(), chosen)
    model.compile(rows(2).half())
    assert "lossScaleUpdateFactor" in optimizer.state_dict()["ipu_state"]


def test_the_device_has_its_own_random_state():
    noisy = Custom(lambda self, x: x + torch.rand_like(x))
    model = poptorch.inferenceModel(noisy, options(randomSeed=3))
    with pytest.raises(poptorch.Error, match="not been compiled"):
        model.rng_state  # noqa: B018
    host = torch.get_rng_state()
    first, state, second = model(rows(2)), model.rng_state, model(rows(2))
    model.rng_state = state
    assert state[0] == 3 and not torch.equal(first, second)
    assert torch.equal(model(rows(2)), second) and torch.equal(torch.get_rng_state(), host)


# Devices


def test_executors_take_turns_on_a_finite_pool(monkeypatch):
    gc.collect()
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "2")
    net, straight = Net(0, 1), trainer(Net(0, 1), options(3))[0]
    straight(rows(3))
    straight(rows(3))
    straight.destroy()
    model, _ = trainer(net, options(3))
    model(rows(3))
    evaluator = poptorch.inferenceModel(net, options(iterations=2))
    assert poptorch.ipuHardwareIsAvailable(2) and not poptorch.ipuHardwareIsAvailable(4)
    with pytest.raises(poptorch.Error, match=r"Failed to acquire 2 IPU\(s\)$"):
        evaluator(rows(2))
    model.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        model.detachFromDevice()
    assert_close(evaluator(rows(2)).mean(), net(rows(2)))
    evaluator.detachFromDevice()
    model(rows(3))
    assert torch.equal(weights(net), weights(straight))
    with pytest.raises(RuntimeError, match="already been wrapped"):
        trainer(net)
    model.destroy()
    assert not model.isCompiled() and type(net.layers[0].bias) is nn.Parameter
    trainer(net, options(3))[0].compile(rows(3))
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    assert not poptorch.ipuHardwareIsAvailable()
    with pytest.raises(poptorch.Error, match="No IPU detected"):
        evaluator(rows(2))


def test_ipus_come_in_powers_of_two():
    with pytest.raises(poptorch.Error, match="power of 2"):
        trainer(chosen=options(replicas=3))[0].compile(rows(3))
    trainer(chosen=options(replicas=3, autoRoundNumIPUs=True))[0].compile(rows(3))
    assert last().ipus == 4
    with pytest.raises(poptorch.Error, match="Too many IPUs"):
        trainer(chosen=options(replicas=128))[0].compile(rows(128))


def test_the_ipu_model(monkeypatch):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    assert trainer(Net(0, 1, 2), options(5, useIpuModel=True))[0](rows(5)) > 0
    for calls in ({"replicas": 2}, {"useOfflineIpuTarget": 2}):
        with pytest.raises(poptorch.Error, match="IPU model"):
            trainer(chosen=options(useIpuModel=True, **calls))[0].compile(rows(2))


def test_an_offline_target_warms_the_cache(tmp_path, monkeypatch):
    def hits(count=12, optimizer=None, **calls):
        chosen = options(enableExecutableCaching=str(tmp_path), **calls)
        model, _ = trainer(None, chosen, **optimizer or {})
        model.compile(rows(count))
        return last().cache_hit

    with monkeypatch.context() as patch:
        patch.setenv("POPTORCH_DOUBLE_IPUS", "0")
        assert not hits(useOfflineIpuTarget=2)
        assert not hits(useOfflineIpuTarget=2, replicas=3)
        with pytest.raises(AssertionError, match="offline"):
            trainer(chosen=options(useOfflineIpuTarget=2))[0](rows(2))
    assert hits(optimizer={"lr": 0.5}, randomSeed=7)
    assert not hits(6)
    assert not hits(24, accumulation=2)
    assert not hits(optimizer={"max_grad_norm": 1.0})
    assert not hits(replicas=3, autoRoundNumIPUs=True)  # Offline, the count is not rounded up.


# The loader


def collate(items):
    if 99 in items:
        raise KeyError("bad sample")
    return {"index": torch.tensor(items), "chunk": torch.full((len(items),), len(items))}


@pytest.fixture
def loader():
    made = []

    def make(mode, dataset=range(24), **settings):
        settings = {"collate_fn": collate, "mode": poptorch.DataLoaderMode[mode], **settings}
        made.append(poptorch.DataLoader(options(2), dataset, 2, **settings))
        return made[-1]

    yield make
    for each in made:
        each.terminate()


@pytest.mark.parametrize(("mode", "chunk"), [("Sync", 4), ("Async", 4), ("AsyncRebatched", 2)])
def test_loader_modes_agree_and_reuse_slots(loader, mode, chunk):
    keys = list(range(21, -1, -1))
    made = loader(mode, sampler=keys, rebatched_worker_size=2)
    kept, seen = [], []
    for batch in made:
        assert batch["chunk"].tolist() == [chunk] * made.combinedBatchSize
        kept.append(batch["index"])
        seen += batch["index"].tolist()
    assert seen == keys[:20]
    assert (kept[0].data_ptr() == kept[3].data_ptr()) == (mode != "Sync")
    assert (kept[0].tolist() == keys[:4]) == (mode == "Sync")
    assert len(made) == (6 if mode == "AsyncRebatched" else 5)


def test_the_fetcher_has_its_own_copy_and_restarts_on_iter(loader):
    keys = list(range(24))
    batches = iter(loader("Async", sampler=keys))
    keys.reverse()
    assert next(batches)["index"].tolist() == [0, 1, 2, 3]
    assert next(itertools.islice(batches, 1))["index"].tolist() == [0, 1, 2, 3]


def test_loader_refusals(loader):
    with pytest.raises(Exception, match=r"pickle|local object"):
        loader("Async", collate_fn=lambda items: collate(items))
    with pytest.raises(TypeError, match="pickle"):
        loader("Async", generator=torch.Generator())
    with pytest.raises(AssertionError, match="rebatched_worker_size"):
        loader("AsyncRebatched", rebatched_worker_size=8)


def test_an_exception_stays_in_the_fetcher(loader):
    with pytest.raises(poptorch.Error, match="failed to start"):
        loader("Async", range(99, 120))
    with pytest.raises(AssertionError, match="error occurred in the data fetcher"):
        list(loader("Async", range(90, 120)))


# popdist


def test_popdist_options_belong_to_the_launcher(monkeypatch):
    import popdist.poptorch

    assert not popdist.isPopdistEnvSet()
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "8")
    monkeypatch.setenv("POPDIST_NUM_IPUS_PER_REPLICA", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    chosen = popdist.poptorch.Options(ipus_per_replica=2).clone()
    assert (chosen.replication_factor, chosen.Distributed.processId) == (2, 3)
    for call in (
        lambda: chosen.replicationFactor(2),
        lambda: chosen.useIpuId(0),
        chosen.Distributed.disable,
        lambda: popdist.poptorch.Options(4),
    ):
        with pytest.raises(RuntimeError):
            call()
    with pytest.raises(poptorch.Error, match=r"popdist\.init"):
        trainer(chosen=chosen)[0].compile(rows(2))


INSTANCE = """
import json, os, pathlib, sys, time
import popdist.poptorch, poptorch, torch

popdist.init()
rank, folder = popdist.getInstanceIndex(), pathlib.Path(sys.argv[1])

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(10.0 * rank))

    def forward(self, x):
        return poptorch.identity_loss(self.weight * x, "mean")

net = Scale()
optimizer = poptorch.optim.SGD(net.parameters(), lr=1.0)
model = poptorch.trainingModel(net, popdist.poptorch.Options(1), optimizer)
batch = torch.tensor([1.0, 2.0]) + 2 * rank
model(batch)
report = {"weight": net.weight.item(), "default_group": torch.distributed.is_initialized()}
model(batch)
os.environ["POPDIST_DOUBLE_TIMEOUT"] = "0.2"
if rank == 0:
    try:
        net.state_dict()
    except poptorch.Error as error:
        report["alone"] = str(error)
for _ in range(600):
    if rank == 1 and not (folder / "0.json").exists():
        time.sleep(0.05)
(folder / f"{rank}.json").write_text(json.dumps(report))
"""


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs mpirun")
@pytest.mark.slow
def test_instances_share_gradients_and_keep_in_step(tmp_path):
    environment = {**os.environ, "POPDIST_NUM_TOTAL_REPLICAS": "4"}
    environment.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    if not INSTALLED:
        environment["PYTHONPATH"] = str(DOUBLES)
    command = ["mpirun", "--oversubscribe", "-n", "2", sys.executable, "-c", INSTANCE, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=180)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    # The mean gradient is 2.5, and nothing has made the starting weights agree.
    assert (first["weight"], second["weight"]) == (-2.5, 7.5)
    assert "out of step at WeightsToHost" in first["alone"] and not first["default_group"]
