"""No dead flag: each setting changes something that a run does, or is refused with a reason."""

import json
import shlex
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import events, ipumae, tensors, write_images
from support.agreement import CAN_RUN_ZEN
from support.small_runs import refusal, small, small_argv, without_reports  # noqa: F401

from ipumae.core.backends.native import backend
from ipumae.core.models.vit.layers import Block
from ipumae.util.config.fields import fields_of
from ipumae.util.config.settings import Settings


class Case(NamedTuple):
    #: What must differ once the flag is added to `given`; or "refused".
    aspect: str
    #: The flag's value and, for a refusal, after an arrow, words of the message.
    value: str
    given: str = ""
    task: str = "finetune"


def weights(value="", given=""):
    return Case("weights", value, given)


def mae(value="", given=""):
    return Case("weights", value, given, "pretrain")


def compiling(value="", given=""):
    if torch.__version__ >= "2.5":
        return Case("compiler", value, given)
    return Case("refused", f"{value} -> needs torch", given)


OFF = "off"
TEACHER, MIXING, ERASING = "--teacher {run}", "--mixup 1 --cutmix 1 --mixup_mode elem", "--reprob 1"
UNSPLIT, TABLE, EPOCHS = "--data_path {unsplit}", "--data_path {table}", "--epochs 3"
WIDE = "--data_path {wide}"
CNN = "{bare} --model cnn --data_path {unsplit} --max_steps 2"
DISTILLING = "{bare} --config tiny_pretrain --data_path {unsplit} --teacher {run} --max_steps 2"
# Only a teacher that has learnt something gives labels.
LEARNING = "--data_path {tinted} --solve_head --epochs 2"
POOL = f"{LEARNING} --unlabelled {{tinted}}"
CASES = {
    "config": weights("{recipe}"),
    "output": Case("files", "{output}/elsewhere"),
    "resume": Case("blocks", "{run}"),
    "max_steps": Case("records", "1"),
    "dry_run": Case("files", ""),
    "saveckp_freq": Case("files", "0", EPOCHS),
    "save_steps": Case("files", "1"),
    "save_minutes": Case("files", "1e-9"),
    "keep_checkpoints": Case("files", "1", EPOCHS),
    "log": Case("files", "other.txt"),
    "print_freq": Case("records", "2"),
    "wandb": Case("wandb", ""),
    "wandb_project_name": Case("wandb", "p", "--wandb"),
    "wandb_run_name": Case("wandb", "r", "--wandb"),
    "tensorboard": Case("files", ""),
    "tags": Case("wandb", "t", "--wandb"),
    "debug": Case("blocks", ""),
    "model": Case("plan", "vit_small_patch16", "{bare} --dry_run --device ipu"),
    "finetune": weights("{run}"),
    "reinitialise": weights("", "--finetune {run}"),
    "pool": weights("grid"),
    "dropout": weights("0.5", CNN),
    "solve_head": weights(),
    "lora_rank": weights("2", "--finetune {run}"),
    "lora_full_blocks": weights("1", "--finetune {run} --lora_rank 2"),
    "auto_defaults": weights(OFF, CNN),
    "input_size": weights("16 32"),
    "patch_size": weights("8"),
    "in_chans": weights("1"),
    "embed_dim": weights("8"),
    "depth": weights("1"),
    "num_heads": weights("1"),
    "decoder_embed_dim": mae("16"),
    "decoder_depth": mae("2"),
    "decoder_num_heads": mae("1"),
    "gelu_type": weights("tanh"),
    "mask_ratio": mae("0.5"),
    "norm_pix_loss": mae(OFF),
    "global_pool": weights(OFF),
    "cls_token": weights(),
    "nb_classes": Case("refused", "7 -> the data has 3 classes"),
    "drop_path": weights("0.5"),
    "linear_probe": weights(),
    "freeze": weights("'blocks.*.mlp'"),
    "freeze_blocks": weights("1"),
    "data_path": weights("{unsplit}"),
    "generated_data": weights("", "--max_steps 2"),
    "seed": weights("1"),
    "val_split": weights("0.4", UNSPLIT),
    "split_seed": weights("1", UNSPLIT),
    "max_labels": weights("6"),
    "selection": Case("refused", "{recipe} -> not a file that `fit` wrote"),
    "crop_shape": weights("image", "--input_size 16 32"),
    "fold": weights("2", UNSPLIT),
    "max_val": Case("scores", "3"),
    "test": Case("refused", f"{OFF} -> needs real data", "--generated_data"),
    "regression": Case("refused", "-> one number an image", "--multi_label"),
    "time_limit": Case("refused", "15 -> with its unit"),
    "retry_seconds": Case("refused", "1 -> needs real data", "--generated_data"),
    "accept_changed_data": Case("accepted", ""),
    "dali": Case("refused", "-> DALI feeds a GPU", "--dry_run --device ipu"),
    "multi_label": weights("", TABLE),
    "ignore_labels": weights("c"),
    "bands": weights("2 1 0", "--mean 0.5 0.5 0.5 --std 0.2 0.2 0.2"),
    "nodata": weights("128"),
    "pages_as_bands": weights("", "--data_path {paged} --in_chans 3"),
    "path_column": weights("other", WIDE),
    "label_column": weights("kind", WIDE),
    "group_column": weights("none", f"{WIDE} --val_split 0.3 --split_column none"),
    "split_column": weights("none", WIDE),
    "image_root": Case("refused", "{unsplit}/a -> fits its name", "--data_path {named}"),
    "label_separator": weights("+", f"{WIDE} --label_column kind"),
    "ignore_files": weights("'0.*'"),
    "mean": weights("0.1 0.2 0.3"),
    "std": weights("0.1 0.2 0.3"),
    "pixel_type": weights("float32"),
    "crop_pct": Case("scores", "0.5"),
    "fast_decode": weights(OFF),
    "max_pixels": Case("refused", "100 -> --max_pixels"),
    "max_bad_fraction": Case("refused", "0.01 -> unreadable", "--data_path {damaged}"),
    "num_workers": Case("loader", "1"),
    "async_type": Case("loader", "async"),
    "rebatched_worker_size": Case("loader", "2"),
    "crop_scale": weights("0.1 0.2"),
    "crop_ratio": weights("0.5 0.6"),
    "hflip": weights("0"),
    "vflip": weights("1"),
    "rot90": weights(),
    "shift": weights("0.2"),
    "tone": weights("0.5"),
    "cutout": weights("0.5"),
    "aa": weights("rand-m9"),
    "color_jitter": weights("0.4"),
    "reprob": weights("1"),
    "remode": weights("const", ERASING),
    "recount": weights("3", ERASING),
    "resplit": weights("", ERASING),
    "crops_per_image": mae("2", "--max_steps 2"),
    "mixup": weights("1"),
    "cutmix": weights("1"),
    "cutmix_minmax": weights("0.4 0.5", MIXING),
    "mixup_prob": weights("0.3", MIXING),
    "mixup_switch_prob": weights("0.9", MIXING),
    "mixup_mode": weights("pair", MIXING),
    "loss": weights("baikal"),
    "smoothing": weights("0.3"),
    "loss_weight": weights("linear"),
    "pos_weight": weights("3", "--loss bce"),
    "teacher": weights("{run}"),
    "distill_type": weights("hard", TEACHER),
    "distill_alpha": weights("0.9", TEACHER),
    "distill_temperature": weights("4", TEACHER),
    "teacher_size": mae("8", DISTILLING),
    "contrast_weight": mae("0.5"),
    "contrast_temperature": mae("1", "--contrast_weight 0.5"),
    "contrast_pool": Case("refused", "4 -> Pass --batch_size 4", "--contrast_weight 1", "pretrain"),
    "adversarial_weight": mae("0.5"),
    "discriminator_lr": mae("0.1", "--adversarial_weight 0.5"),
    "unlabelled": weights("{tinted}", LEARNING),
    "unlabelled_ratio": weights("1", POOL),
    "unlabelled_weight": weights("3", POOL),
    "strong_augment": weights("0", POOL),
    "pseudo_threshold": weights("0.99999", POOL),
    "pseudo_warmup": weights("0.6", POOL),
    "pseudo_round": Case("records", "1", POOL),
    "pseudo_decay": weights("0", f"{POOL} --pseudo_round 1 --lr 0.05"),
    "epochs": Case("records", "3"),
    "start_epoch": Case("records", "1", EPOCHS),
    "epoch_fraction": Case("records", "0.5"),
    "opt": weights("lion"),
    "betas": weights("0.5 0.5"),
    "opt_eps": weights("0.1"),
    "momentum": weights("0.5", "--opt sgd"),
    "nesterov": weights("", "--opt sgd"),
    "weight_decay": weights("0.5"),
    "layer_decay": weights("0.5"),
    "clip_grad": weights("0.01", "--opt sgd"),
    "blr": weights("0.5"),
    "lr": weights("0.1"),
    "sched": weights("constant"),
    "warmup_epochs": weights("1"),
    "warmup_steps": weights("2"),
    "warmup_lr": weights("1e-4", "--warmup_steps 2"),
    "min_lr": weights("1e-4"),
    "decay_epochs": weights("0.5", "--sched step"),
    "decay_rate": weights("0.5", "--sched step --decay_epochs 0.5"),
    "optimizer_step": weights("2"),
    "ema_decay": Case("files", "0.9"),
    "max_skips": Case("records", "1", f"{EPOCHS} --lr 1e30"),
    "device": Case("plan", "ipu", "--dry_run --accum_iter 4"),
    "batch_size": weights("4"),
    "gradient_accumulation_count": weights("2"),
    "global_batch_size": weights("16"),
    "replica": weights("2"),
    "device_iterations": weights("2"),
    "precision": weights("bf16"),
    "half": Case("plan", "", "{bare} --dry_run --device ipu"),
    "loss_scale": Case("refused", "8 -> it needs fp16"),
    "pipeline": Case("plan", "1 1"),
    "pipeline_ranks": Case("plan", "2", "--dry_run --accum_iter 4"),
    "rts": Case("plan", "", "{bare} --dry_run --config vit_base_finetune --no_rts"),
    "fsdp": Case("refused", "-> an IPU splits a model", "--dry_run --device ipu"),
    "grad_checkpointing": Case("blocks", ""),
    "kernels": weights("zen") if CAN_RUN_ZEN else Case("refused", "zen -> they need"),
    "compile": compiling(),
    "compile_only": compiling(),
    "cache_dir": compiling("{output}/cache", "--compile"),
    "timeout": Case("loader", "99"),
    # The launcher's environment says the same, and is what every launcher sets.
    "local_rank": Case("accepted", "0"),
    **{
        name: Case("refused", f"{value} -> applies to the IPU")
        for name, value in {
            "ipus": "2",
            "pod": "4",
            "use_als": "",
            "stochastic_rounding": OFF,
            "half_partials": OFF,
            "float32_accumulators": "",
            "offload_optimizer": "",
            "memory_proportion": "0.3",
            "ipu_model": "",
            "snapshot_steps": "5",
        }.items()
    },
    "eval": Case("files", "", "--resume {run}"),
    "dist_eval": Case("refused", f"{OFF} -> always"),
    "eval_freq": Case("records", "2", EPOCHS),
    "best_metric": Case("scores", "loss"),
    "early_stopping": Case("records", "1", f"{EPOCHS} --lr 0"),
    "top_k": Case("scores", "2"),
    "class_parents": Case("scores", "{parents}"),
    "probe_data": Case("records", "{unsplit}", task="pretrain"),
}


class Bench:
    """Runs commands, and notes all that can be seen of each."""

    def __init__(self, folder):
        self.folder, self.seen, rng = folder, {}, np.random.default_rng(0)
        counts = {"train/a": 8, "train/b": 5, "train/c": 3, "val/a": 2, "val/b": 2, "val/c": 2}
        for name, count in counts.items():
            (folder / "data" / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 256, (48, 48, 3), np.uint8)
                Image.fromarray(pixels).save(folder / "data" / name / f"{index}.jpg")
        rows = [f"{path},{path.parent.name}\n" for path in sorted(folder.glob("data/train/*/*"))]
        (folder / "empty.jpg").touch()
        paths = sorted(folder.glob("data/train/*/*"))
        wide = [
            f"{path},{paths[-n]},{path.parent.name},x{'+y' * (n % 2)},{n // 4},{n % 5 == 0}\n"
            for n, path in enumerate(paths)
        ]
        for n, path in enumerate(paths[4:]):
            first, *rest = Image.open(path).split()
            (folder / "paged" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            first.save(
                folder / "paged" / "ab"[n % 2] / f"{n}.tif", save_all=True, append_images=rest
            )
        texts = {
            "wide": "".join(["path,other,label,kind,patient,is_valid\n", *wide]),
            "named": "path,label\nempty.jpg,a\n",
            "table": "".join(["path,label\n", *rows]),
            "damaged": "".join(["path,label\n", *rows, "empty.jpg,a\n"]),
            "parents": "class,parent\na,x\nb,x\nc,y\n",
            "recipe": "base: tiny_finetune\nsmoothing: 0.3\n",
        }
        self.places = {"unsplit": folder / "data" / "train", "paged": folder / "paged"}
        self.places["tinted"] = write_images(folder / "tinted", dict.fromkeys("abc", 6))
        for name, text in texts.items():
            self.places[name] = folder / f"{name}.{'yml' if name == 'recipe' else 'csv'}"
            self.places[name].write_text(text)
        self.places["run"] = small("finetune", folder / "data", folder / "run", self.SHORT)

    SHORT = "--batch_size 8 --epochs 1 --num_workers 0"

    def argv(self, task, flags, output):
        """With {bare}, the flags are all that the command gets."""
        words = flags.format(output=output, bare="", **self.places)
        if "{bare}" in flags:
            return [task, "--output", output, *shlex.split(words)]
        return small_argv(task, self.folder / "data", output, f"{self.SHORT} {words}")

    def observe(self, task, flags):
        if (task, flags) not in self.seen:
            self.seen[task, flags] = self._run(
                task, flags, self.folder / str(len(self.seen)) / "run"
            )
        return self.seen[task, flags]

    def _run(self, task, flags, output):
        wandb, blocks, compiled, forward = mock.MagicMock(), [], [], Block.forward
        with pytest.MonkeyPatch.context() as patch, mock.patch.dict("os.environ") as environment:
            patch.setitem(sys.modules, "wandb", wandb)
            patch.setattr(backend, "load", load := mock.Mock(wraps=backend.load))
            patch.setattr(
                torch,
                "compile",
                lambda f, **_: compiled.append(environment.get("TORCHINDUCTOR_CACHE_DIR")) or f,
            )
            patch.setattr(
                Block,
                "forward",
                lambda *a: blocks.append(torch.is_anomaly_enabled()) or forward(*a),
            )
            code = ipumae(*self.argv(task, flags, output))
        assert code == (3 if "--lr 1e30" in flags and code else 0)

        def document(name):
            return json.loads((output / name).read_text()) if (output / name).exists() else {}

        trained = (output / "model.safetensors").exists()
        kinds = ("train", "eval", "probe", "pool") if (output / "metrics.jsonl").exists() else ()
        options = [call[1] for call in load.call_args_list]
        return {
            "weights": trained and {k: v.numpy().tobytes() for k, v in tensors(output).items()},
            "records": [(kind, e["step"]) for kind in kinds for e in events(output, kind)],
            "scores": [document("summary.json").get(key) for key in ("eval", "best")],
            "plan": document("plan.json"),
            "files": sorted(str(path.relative_to(output)) for path in output.rglob("*")),
            "loader": [[o[k] for k in ("workers", "chunk", "ahead", "timeout")] for o in options],
            "wandb": [
                [c[1][k] for k in ("project", "name", "tags")] for c in wandb.init.call_args_list
            ],
            "blocks": blocks,
            "compiler": compiled and (compiled, trained),
        }


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("settings"))


def test_every_setting_has_a_case():
    assert CASES.keys() == fields_of(Settings).keys()


@pytest.mark.parametrize("name", CASES)
def test_a_setting_changes_the_run_or_is_refused(name, bench, capsys, tmp_path):
    aspect, value, given, task = CASES[name]
    value, _, words = (part.strip() for part in value.partition("->"))
    flags = f"{given} --no_{name}" if value == OFF else f"{given} --{name} {value}"
    if aspect == "refused":
        assert words in refusal(capsys, *bench.argv(task, flags, tmp_path))
    elif aspect == "accepted":  # This also shows that the aspects differ only for a reason.
        assert bench.observe(task, flags) == bench.observe(task, given)
    else:
        with_it, without = bench.observe(task, flags), bench.observe(task, given)
        assert with_it[aspect] != without[aspect]


@pytest.mark.parametrize(
    "flags",
    [
        "--mixup_mode elem",
        "--mixup 1 --mixup_switch_prob 0.2",
        "--recount 2",
        "--distill_alpha 0.2",
        "--teacher x --distill_type hard --distill_temperature 2",
        "--pos_weight 2",
        "--decay_rate 0.5",
        "--sched constant --min_lr 1e-5",
        "--lr 1e-4 --min_lr 1e-3",
        "--warmup_steps 0 --warmup_lr 1e-5",
        "--linear_probe --layer_decay 0.5",
        "--linear_probe --freeze_blocks 1",
        "--generated_data --val_split 0.2",
        "--generated_data --max_labels 4",
        "--multi_label --top_k 2",
        "--wandb_run_name x",
        "--tags x",
        "--cache_dir x",
        "--val_split 0.2",
        "--data_path {unsplit} --val_split 0 --top_k 2",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, bench, capsys, tmp_path):
    idle = flags[flags.rindex("--") :].split()[0]
    message = refusal(capsys, *bench.argv("finetune", flags, tmp_path))
    assert message.startswith(f"error: {idle} ")
    assert "is refused: " in message
