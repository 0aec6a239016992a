"""Distillation, the extra terms and self-training: on two ranks, across a resume and on the IPU."""

# ruff: noqa: F811  (fixtures are imported by name)

import pytest
from support import events, ipumae, losses, tensors
from support.agreement import assert_identical, needs_fsdp, needs_pipelining
from support.ipu import compiled, poptorch, small  # noqa: F401
from support.processes import Job, commands
from support.small_runs import refusal, without_reports  # noqa: F401
from support.weights import small as small_weights
from support.weights import small_resnet

from ipumae.core.weights import save_weights

SHARED = "--global_batch_size 16 --epochs 2 --lr 3e-3 --opt_eps 1e-6 --drop_path 0.1 --eval_freq 2"
CASES = {
    "features": ("pretrain", "--teacher {vit} --teacher_size 24"),
    "contrast": ("pretrain", "--contrast_weight 0.5"),
    "features-contrast": ("pretrain", "--teacher {vit} --contrast_weight 0.5"),
    "adversarial": ("pretrain", "--adversarial_weight 0.5 --discriminator_lr 1e-2 --clip_grad 1"),
    "logits": ("finetune", "--teacher {vit} --ema_decay 0.8"),
    "self": ("finetune", "--unlabelled {data} --solve_head --pseudo_round 3 --mixup 0.5"),
}


@pytest.fixture(scope="module")
def argv(data, tmp_path_factory):
    vit = tmp_path_factory.mktemp("teacher") / "vit.safetensors"
    fields = {"layer_scale": True, "registers": 1, "global_pool": False}
    save_weights(vit, small_weights(**fields, classes=("dog", "cat", "bee", "ant")))

    def command(name, folder, more=""):
        task, flags = CASES[name]
        return small(
            task, data, folder / name, f"{SHARED} {flags.format(vit=vit, data=data)} {more}"
        )

    return command


@pytest.fixture(scope="module")
def alone(argv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert commands(*(argv(name, folder) for name in CASES)) == 0
    assert all(record["used"] > 0.2 for record in events(folder / "self", "pool"))
    return folder


def assert_same_terms(run, reference):
    for found, wanted in zip(*(events(x) for x in (run, reference))):
        terms = [key for key in wanted if key.startswith("loss")]
        assert [found[key] for key in terms] == pytest.approx(
            [wanted[key] for key in terms], abs=1e-4
        )
    assert len(losses(run)) == len(losses(reference)) == 8


@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_bit_identical_and_publishes_only_the_network(name, argv, alone, tmp_path):
    assert commands(argv(name, tmp_path, "--max_steps 5"), argv(name, tmp_path)) == 0
    assert_identical(tmp_path / name, alone / name)
    assert events(tmp_path / name, "pool") == events(alone / name, "pool")
    assert not [key for key in tensors(alone / name) if key.startswith(("extras", "teacher"))]


@pytest.mark.parametrize(
    "flags",
    ["", pytest.param("--fsdp", marks=[needs_fsdp, pytest.mark.slow])],
)
def test_two_ranks_of_8_agree_with_one_of_16(flags, argv, alone, tmp_path):
    Job(2, commands, *(argv(name, tmp_path, f"--batch_size 8 {flags}") for name in CASES)).succeed()
    for name in CASES:
        assert_same_terms(tmp_path / name, alone / name)
        norms = [[record["grad_norm"] for record in events(x / name)] for x in (tmp_path, alone)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@needs_pipelining
@pytest.mark.slow
def test_a_pipeline_agrees_with_accumulation(argv, tmp_path):
    assert commands(*(argv(name, tmp_path / "one", "--batch_size 4") for name in CASES)) == 0
    flags = "--batch_size 4 --pipeline_ranks 2"
    Job(2, commands, *(argv(name, tmp_path / "two", flags) for name in CASES)).succeed()
    for name in CASES:
        assert_same_terms(tmp_path / "two" / name, tmp_path / "one" / name)


@pytest.mark.parametrize("name", CASES)
def test_the_ipu_matches_the_cpu_across_a_resume(name, compiled, argv, tmp_path):
    # Two replicas of 2 make the same contrastive pools as micro-batches of 4.
    assert ipumae(*argv(name, tmp_path / "cpu", "--batch_size 4")) == 0
    ipu = argv(name, tmp_path / "ipu", "--device ipu --ipus 2 --replica 2 --batch_size 2")
    assert commands([*ipu, "--max_steps", "5"], ipu) == 0
    found, wanted = (tmp_path / device / name for device in ("ipu", "cpu"))
    assert_same_terms(found, wanted)
    assert compiled[-1].travelling == set()
    for ours, theirs in zip(events(found, "eval_ema")[-1:], events(wanted, "eval_ema")):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)


def test_the_ipus_average_moves_by_powers_of_the_decay(poptorch, data, tmp_path):
    flags = "--device ipu --ipus 1 --epochs 2 --lr 0.05 --ema_decay 0.97"
    flags += " --save_steps 1 --keep_checkpoints 9"
    for name, stops in (("whole", [8]), ("cut", [4, 8])):
        for stop in stops:
            assert (
                ipumae(*small("finetune", data, tmp_path / name, f"{flags} --max_steps {stop}"))
                == 0
            )
    bias = [tensors(path)["head.bias"] for path in sorted(tmp_path.glob("whole/checkpoints/*"))]
    expected = 0  # Every three updates, and then the two since.
    for step, gap in ((3, 3), (6, 3), (8, 2)):
        expected = 0.97**gap * expected + (1 - 0.97**gap) * bias[step - 1]
    whole, cut = (
        tensors(tmp_path / name / "ema.safetensors")["head.bias"] for name in ("whole", "cut")
    )
    assert whole.tolist() == cut.tolist() == pytest.approx(expected.tolist(), abs=1e-7)


def test_what_the_ipu_cannot_lower_is_refused(data, tmp_path, capsys):
    small_resnet(tmp_path / "resnet")
    dry = small("pretrain", data, tmp_path / "run", "--device ipu --dry_run")
    assert "only our own ViT can be cut" in refusal(capsys, *dry, "--teacher", tmp_path / "resnet")
    assert "one optimizer" in refusal(capsys, *dry, "--adversarial_weight", 1, "--opt", "lamb")
