"""Flags, recipes and YAML files, from the command line to the plan."""

import contextlib
import json
import random
import runpy
import subprocess
import sys

import pytest
import yaml
from support import ROOT, ipumae
from support.small_runs import refusal

from ipumae.core.planning.plan import make_plan
from ipumae.util.config import rules
from ipumae.util.config.architecture import DataFacts
from ipumae.util.config.fields import fields_of
from ipumae.util.config.recipes import layers_of, named_recipes
from ipumae.util.config.request import as_plain, read_request
from ipumae.util.config.settings import Settings
from ipumae.util.errors import UserError
from ipumae.util.io.run_folder import write_config


def settings(task, flags):
    return read_request(task, flags.split()).settings


def plan(task, flags, ranks=1, data=None):
    request = rules.consistent(read_request(task, flags.split()))
    return make_plan(request, request.settings.device.replace("auto", "cpu"), ranks, data=data)


def recipe(tmp_path, text, name="mine.yml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def task_of(name):
    return named_recipes()[name].get("task") or task_of(named_recipes()[name]["base"])


def test_flags_as_people_type_them():
    s = settings(
        "pretrain",
        "--batch-size=8 --no-norm-pix-loss --accum_iter 2 --output_dir a-b --local-rank=0 --resume "
        "--pipeline 2,2 1 --nodata -3.4e38 --device CPU --input_size 32 64 --betas none --freeze",
    )
    assert (s.batch_size, s.gradient_accumulation_count, s.norm_pix_loss) == (8, 2, False)
    assert (s.output, s.resume, s.pipeline, s.input_size) == ("a-b", "", (2, 2, 1), (32, 64))
    assert (s.nodata, s.device, s.betas, s.freeze) == (-3.4e38, "cpu", None, ())
    s = settings("finetune", "--ignore_labels none --teacher none --aa none")
    assert (s.ignore_labels, s.teacher, s.aa) == (("none",), None, "none")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pretrain --batchsize 2", "Did you mean --batch_size?"),
        ("pretrain --epoch 2", "Did you mean --epochs?"),
        ("pretrain --config tiny_pretrian", "Did you mean tiny_pretrain?"),
        ("pretrain --config tiny_finetune", "is a recipe for finetune"),
        ("pretrain --model vit_base_patch16", "Did you mean mae_vit_base_patch16?"),
        ("pretrain --sched cosin", "Did you mean cosine?"),
        ("pretrain --mixup 0.8", "belongs to finetune"),
        ("pretrain --half true", "a switch takes no value"),
        ("pretrain --lr 0,001", "decimal point"),
        ("pretrain --lr -1e-3", "must be in [0, inf)"),
        ("pretrain --epochs 1.5", "whole number"),
        ("pretrain --log metrics.jsonl", "other files"),
        ("pretrain --warmup_epochs 1 --warmup_steps 4", "already"),
        ("pretrain --remap_so x.so", "no custom operators"),
        ("pretrain --checkpoint c.pth", "--finetune"),
        ("pretrain --log_dir x", "--tensorboard"),
        ("finetune --nodes 4", "torchrun"),
        ("finetune --job_dir x", "--output"),
        ("finetune --eval", "--resume WEIGHTS"),
        ("finetune", "--data_path"),
        ("finetune --data_path /no/such/folder", "does not exist"),
        ("finetune --linear_probe --config tiny_finetune --batch_size 1", "at least 2"),
        ("pretrain --config tiny_pretrain --input_size 30 64", "24x64 and 32x64"),
        ("pretrain --config tiny_pretrain --pipeline 3 3 --dry_run", "--pipeline"),
        ("pretrain --config vit_base_pod16 --accum_iter 2 --dry_run", "at least"),
        ("pretrain --config tiny_pretrain --freeze blcoks --dry_run", "matches no parameter"),
        ("pretrain --config tiny_pretrain --aa randm9 --dry_run", "not a timm policy"),
    ],
)
def test_a_mistake_gets_its_remedy_and_writes_nothing(line, words, capsys, tmp_path):
    assert words in refusal(capsys, *line.split(), "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_help_errors_and_dry_runs_import_no_torch(tmp_path):
    script = """
import sys
from ipumae.__main__ import main
for line, code in [
    ("pretrain --help", 0), ("finetune --help", 0), ("pretrain --opt adamww", 2),
    ("finetune --bach_size 2", 2), ("finetune --data_path /no/such/folder", 2),
    ("pretrain --config tiny_pretrain --input_size 30 --generated_data", 2),
    ("finetune --config vit_base_finetune --dry_run", 0),
]:
    try:
        assert main([*line.split(), "--output", sys.argv[1]]) == code, line
    except SystemExit as stop:
        assert stop.code == code, line
assert not {"torch", "timm"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Optimizer and schedule:" in done.stdout
    assert "(default: 0.05)" in done.stdout


@pytest.mark.parametrize(
    ("flags", "total", "lr"),
    [
        ("", 4128, 1.5e-4 * 4128 / 256),
        ("--lr 0.5 --blr 0.1", 4128, 0.5),
        ("--global_batch_size 1536 --accum_iter 20 --blr 0.5", 1536, 3.0),
        ("--device cpu", 4128, 1.5e-4 * 4128 / 256),
        ("--device cuda --replica 2 --batch_size 4 --accum_iter 8", 64, 1.5e-4 / 4),
    ],
)
def test_batch_arithmetic_in_a_dry_run(flags, total, lr, tmp_path):
    line = f"pretrain --config vit_base_pod16 --dry_run --output {tmp_path} {flags}"
    assert ipumae(*line.split()) == 0
    record = json.loads((tmp_path / "plan.json").read_text())
    assert (record["global_batch_size"], record["lr"]) == (total, pytest.approx(lr))
    assert record["stages"]
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_ranks_fold_a_recipes_replicas_or_are_refused():
    batch = plan("pretrain", "--config vit_base_pod16 --device cpu", ranks=8).batch
    assert (batch.total, batch.micro, batch.accumulation) == (4128, 6, 86)
    with pytest.raises(UserError, match="numbers of processes work: 1, 2, 4, 8"):
        plan("pretrain", "--config vit_base_pod16 --device cpu", ranks=3)


def test_what_does_not_apply_is_set_aside_from_a_recipe_and_refused_as_a_flag():
    line = "--config vit_base_finetune --device cpu --async_type normal"
    aside = {note.split()[0] for note in plan("finetune", line).request.set_aside}
    assert {"ipus", "pipeline", "loss_scale", "rebatched_worker_size"} <= aside
    for flag in ("--ipus 4", "--rebatched_worker_size 256"):
        with pytest.raises(UserError, match=f"{flag} is refused"):
            plan("finetune", f"{line} {flag}")
    assert (
        plan("finetune", "--config vit_base_finetune --precision fp32").settings.precision == "fp32"
    )


@pytest.mark.parametrize("name", named_recipes())
def test_every_recipe_plans_on_its_device_and_on_the_cpu(name):
    own, cpu = (plan(task_of(name), f"--config {name} {flag}") for flag in ("", "--device cpu"))
    assert (own.batch.total, own.settings.lr, own.spec) == (
        cpu.batch.total,
        cpu.settings.lr,
        cpu.spec,
    )


_TINY = (
    "--input_size 32 32 --patch_size 8 --embed_dim 64 --depth 4 --num_heads 4 --in_chans 3 "
    "--batch_size 16 --accum_iter 1 --opt adamw --sched cosine --clip_grad none --layer_decay 1 "
    "--aa none --reprob 0"
)
_POD = "--device ipu --ipus 4 --weight_decay 0.05 --half --precision fp16 --async_type rebatch "
_POD_PRETRAIN = _POD + (
    "--model mae_vit_base_patch16 --batch_size 6 --pipeline 3 3 3 3 2 2 2 2 --blr 1.5e-4 "
    "--epochs 1600 --warmup_epochs 40 --norm_pix_loss --gelu_type tanh --betas 0.9 0.95 "
    f"--loss_scale {2**23} --optimizer_step 10"
)
PROMISED = {
    "tiny_pretrain": _TINY,
    "tiny_finetune": f"{_TINY} --global_pool --mixup 0 --cutmix 0",
    "vit_base_pod16": f"{_POD_PRETRAIN} --accum_iter 172 --replica 4 --rts",
    "vit_base_pod64": f"{_POD_PRETRAIN} --accum_iter 43 --replica 16 --no_rts",
    "vit_base_finetune": _POD
    + "--model vit_base_patch16 --batch_size 8 --accum_iter 256 --replica 4 --pipeline 3 3 3 3 "
    "--blr 5e-4 --layer_decay 0.65 --epochs 100 --warmup_epochs 5 --drop_path 0.1 --mixup 0.8 "
    "--cutmix 1 --reprob 0.25 --loss_scale 1024 --smoothing 0.1 --rts --rebatched_worker_size 256",
}


@pytest.mark.parametrize("name", PROMISED)
def test_recipes_keep_their_published_values(name):
    promised = read_request(task_of(name), PROMISED[name].split())
    resolved = plan(task_of(name), f"--config {name}").settings
    for key in promised.typed:
        assert getattr(resolved, key) == getattr(promised.settings, key), key


@pytest.mark.parametrize(
    ("task", "flags", "ranks", "total"),
    [
        # As Graphcore's MAE application is run.
        ("pretrain", "--config vit_base_pod16 --epochs 1 --warmup_epochs 0 --wandb", 1, 4128),
        ("pretrain", "--config vit_base_pod64 --epochs 3 --wandb --wandb_run_name x", 4, 4128),
        ("pretrain", "--config vit_base_pod16 --async_type async --resume --use_als", 1, 4128),
        ("finetune", "--config vit_base_finetune --finetune a.pth --log finetune", 1, 8192),
        # As facebookresearch/mae is run.
        (
            "pretrain",
            "--batch_size 64 --model mae_vit_large_patch16 --norm_pix_loss --mask_ratio 0.75 "
            "--epochs 800 --warmup_epochs 40 --blr 1.5e-4 --weight_decay 0.05",
            64,
            4096,
        ),
        (
            "finetune",
            "--accum_iter 4 --batch_size 32 --model vit_base_patch16 --finetune a.pth --epochs 100 "
            "--blr 5e-4 --layer_decay 0.65 --drop_path 0.1 --mixup 0.8 --cutmix 1.0 --reprob 0.25 "
            "--dist_eval --local_rank 0 --output_dir out",
            8,
            1024,
        ),
        (
            "finetune",
            "--linear_probe --batch_size 512 --model vit_base_patch16 --cls_token --epochs 90 "
            "--finetune a.pth --blr 0.1 --weight_decay 0.0 --dist_eval",
            32,
            16384,
        ),
    ],
)
def test_command_lines_carry_over(task, flags, ranks, total):
    made = plan(task, f"{flags} --data_path imagenet", ranks)
    assert made.batch.total == total
    assert made.settings.lr == made.settings.blr * total / 256


@pytest.mark.parametrize(
    ("images", "side", "expected"),
    [
        (300, 28, ((28, 28), 4, 192, 32)),
        (5_000, 900, ((224, 224), 16, 192, 64)),
        (50_000, 100, ((96, 96), 8, 384, 64)),
        (1_000_000, 400, ((224, 224), 16, 768, 64)),
    ],
)
def test_defaults_follow_the_data(images, side, expected):
    facts = DataFacts(images, ("a", "b"), (side, side), 3, 3, False, None)
    for task in ("pretrain", "finetune"):
        made = plan(task, "", data=facts)
        spec = made.spec
        assert (
            spec.flat.input_size,
            spec.flat.patch_size,
            spec.flat.embed_dim,
            made.batch.total,
        ) == expected
        assert made.schedule.total_steps >= 1000


def test_a_probe_has_the_papers_defaults_unless_a_named_recipe_speaks(tmp_path):
    for flags in ("--linear_probe", f"--config {recipe(tmp_path, 'linear_probe: yes')}"):
        s = settings("finetune", flags)
        assert (s.opt, s.lr, s.weight_decay, s.aa, s.drop_path) == ("lars", 6.4, 0, "none", 0)
    assert settings("finetune", "--linear_probe --opt sgd").lr == 0.05
    assert settings("finetune", "--linear_probe --config tiny_finetune").opt == "adamw"


def test_defaults_then_bases_then_the_file_then_flags(tmp_path):
    recipe(tmp_path, "base: tiny_finetune\nlr: 5e-4\nepochs: 7\nseed: 1\n", "base.yml")
    path = recipe(tmp_path, "base: base.yml\nseed: 010\nignore-labels: [no, 1.0]\nno_half: on\n")
    s = settings("finetune", f"--config {path} --epochs 9")
    assert (s.min_lr, s.depth, s.lr, s.seed, s.epochs) == (1e-6, 4, 5e-4, 10, 9)
    assert (s.ignore_labels, s.half) == (("no", "1.0"), False)
    s = settings("finetune", f"--config {path} --blr 0.1 --model vit_small_patch16")
    assert (s.lr, s.depth) == (None, None)


def test_an_ipu_runs_config_moves_to_another_device(tmp_path):
    on_ipu = plan("pretrain", "--config vit_base_pod16")
    write_config(tmp_path, "pretrain", as_plain(on_ipu.settings, "pretrain"))
    assert plan("pretrain", f"--config {tmp_path}").stages == on_ipu.stages
    moved = plan("pretrain", f"--config {tmp_path} --device cpu")
    assert (moved.batch.total, moved.settings.half, moved.settings.precision) == (
        4128,
        True,
        "auto",
    )


CLEAN = "lr: 5e-4\ntags:\n  - café\nresume: False\nhalf: True\nbetas: [0.9, 0.95]\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  -", "\t-").replace(": ", ":\t"),
        CLEAN.replace(" ", "\xa0"),
        f"---\n# A note\n{CLEAN}...\n",
        CLEAN.replace("[0.9, 0.95]", "0.9 0.95").replace("5e-4", "'.0005'"),
        json.dumps(yaml.safe_load(CLEAN)),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(saved, tmp_path):
    (values,) = layers_of(str(recipe(tmp_path, saved)), "pretrain").values()
    expected = {"lr": 5e-4, "tags": ("café",), "resume": None, "half": True, "betas": (0.9, 0.95)}
    assert values == expected


def _growing(first, step):
    return f"tags:\n- &a0 {first}\n" + "".join(f"- &a{n + 1} {step(n)}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bach_size: 2", "Did you mean batch_size"),
        ("seed: 1\nseed: 2", "line 2 .* set twice"),
        ("accum-iter: 1\ngradient_accumulation_count: 2", "set twice"),
        ("vit_base_pod16:\n  half: true", "top level"),
        ("mixup: 0.8", "belongs to finetune"),
        ("lr: [1, 2]", "one value"),
        ("seed:", "needs a value"),
        ("lr: 1\n  seed: 2", "line 2"),
        ("", "empty"),
        ("lr=1", "setting: value"),
        ("base: mine.yml", "its own base"),
        ("format_version: 99", "version"),
        ("seed: !!python/name:os.getpid", "not valid YAML"),
        pytest.param("#" * 2**21, "limit", id="long"),
        pytest.param(_growing("[x]", lambda n: f"[*a{n}, *a{n}]"), "nested", id="aliases"),
        pytest.param(
            _growing("{x: 1}", lambda n: f"{{<<: [*a{n}, *a{n}]}}"), "keys|nested", id="merges"
        ),
    ],
)
def test_a_bad_recipe_is_refused_with_the_cause(text, words, tmp_path):
    with pytest.raises(UserError, match=words):
        layers_of(str(recipe(tmp_path, text)), "pretrain")


def _some_value(field, rng):
    rule = field.rule
    if field.element is bool:
        return rng.random() < 0.5

    def one():
        if field.element is str:
            return rng.choice(rule.choices or ["a b", "no", "1e3", "é: #x", "~x", "a,b", "'", "%s"])
        if field.element is int:
            most = float(rule.within[1:-1].split(",")[1]) if rule.within else 9999
            return rng.randint(1, int(min(most, 9999)))
        return rng.random() * 0.49 + 1e-9

    return [one() for _ in range(rng.choice(rule.count or (1, 3)))] if field.is_list else one()


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_any_settings_survive_flags_and_config_yml(task, tmp_path):
    rng = random.Random(0)
    fields = [f for f in fields_of(Settings).values() if f.rule.only in ("", task)]
    unkept = ("config", "resume", "local_rank", "time_limit")  # The chosen length is kept instead.
    fields = [f for f in fields if f.name not in unkept]
    for _ in range(10):
        values, argv = {f.name: _some_value(f, rng) for f in rng.sample(fields, 30)}, []
        for name, value in values.items():
            flag = ("no_" * (value is False) + name).replace("_", rng.choice("-_"))
            words = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            argv += [f"--{flag}", *map(str, words)]
        read = read_request(task, argv).settings
        plain = as_plain(read, task)
        assert {name: plain[name] for name in values} == values
        write_config(tmp_path, task, plain)
        again = as_plain(settings(task, f"--config {tmp_path}"), task)
        assert {**again, "config": None} == plain


def test_garbled_input_is_read_or_refused_and_never_crashes(tmp_path):
    rng = random.Random(0)
    names = [f"--{name}" for name in fields_of(Settings)]
    words = [
        "0",
        "1",
        "2",
        "-1",
        ".5",
        "nan",
        "1e999",
        "",
        "none",
        "-",
        "--",
        "²",
        "1,",
        "ipu",
        "%",
    ]
    for _ in range(80):
        argv = [
            w for _ in range(2) for w in (rng.choice(names), *rng.sample(words, rng.randrange(3)))
        ]
        with contextlib.suppress(UserError):
            request = rules.consistent(read_request("finetune", argv))
            assert make_plan(request, "cpu", 1).schedule.rate(1) >= 0
    marks = [*":-[]{}&*!|>'\"#,?%@\\\t\n\x00\x85", "<<: ", "null", "!!set ", "!!binary ", "base: "]
    for _ in range(400):
        text = list(f"base: tiny_pretrain\nformat_version: 1\n{CLEAN}")
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(marks)
        with contextlib.suppress(UserError):
            assert layers_of(str(recipe(tmp_path, "".join(text))), "pretrain")


def test_the_settings_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "run python scripts/settings_reference.py"
