"""Which settings go together, and which apply to which device."""

from __future__ import annotations

import logging
import os

from ..errors import UserError
from .auto_defaults import solves_probe
from .devices import traits_of
from .durations import seconds_in
from .fields import fields_of
from .optimizers import OPTIONS, SEPARABLE, beta_count, options_of
from .request import Request
from .settings import IpuSettings, ReadingSettings, SelfTrainingSettings, Settings, tagged
from .spec import ModelSpec

log = logging.getLogger("ipumae")

_RUN_FILE_ENDINGS = (".json", ".jsonl", ".safetensors", ".html", ".yml", ".lock")
_RUN_FOLDERS = ("", ".", "..", "checkpoints", "pictures", "tensorboard", "wandb", "eval")
IPU_OPTIMIZERS = ("adamw", "adam", "sgd", "rmsprop", "lamb")
_CANNOT_CLIP = {
    "lamb": "PopTorch's LAMB cannot clip gradients",
    "rmsprop": "PopTorch's RMSprop cannot clip gradients",
    "sgd": "PopART would clip SGD's velocity, not the gradient",
}


def consistent(request: Request) -> Request:
    """Refuse contradictions, and flags that would do nothing, on any device."""
    s = request.settings
    for name in ("crop_scale", "crop_ratio", "cutmix_minmax"):
        pair = getattr(s, name)
        if pair and pair[0] > pair[1]:
            raise UserError(f"--{name} takes the least value first, not {pair[0]} {pair[1]}.")
    if s.cls_token is not None and s.cls_token == s.global_pool:
        raise UserError("--cls_token and --global_pool contradict each other. Give one.")
    if s.pool:
        request = (
            request
            if not request.typed & {"cls_token", "global_pool"}
            else request.without("pool", "--cls_token and --global_pool choose the pooling already")
        )
    if s.eval and not s.resume:
        raise UserError("--eval needs the weights to score: add --resume WEIGHTS.")
    if s.epochs is not None and s.start_epoch >= s.epochs:
        raise UserError(f"--start_epoch {s.start_epoch} must be below --epochs {s.epochs}.")
    if s.multi_label and s.loss not in (None, "bce"):
        raise UserError(f"--loss {s.loss} takes one label an image; --multi_label needs bce.")
    if s.multi_label and s.teacher:
        raise UserError("--teacher gives one distribution an image, so not with --multi_label.")
    if s.nesterov and s.momentum == 0:
        raise UserError("--nesterov needs a --momentum above 0.")
    if {"warmup_epochs", "warmup_steps"} <= request.typed and s.warmup_epochs is not None:
        request = request.without("warmup_steps", "--warmup_epochs sets the warm-up already")
    if s.log.endswith(_RUN_FILE_ENDINGS) or os.path.basename(s.log) in _RUN_FOLDERS:
        raise UserError(f"--log {s.log!r} is a name like the run's other files. Try log.txt.")
    if s.generated_data and "data_path" in request.typed:
        log.info(f"--generated_data is on, so {s.data_path} is not read.")
    if not s.dist_eval:
        raise UserError("--no_dist_eval is refused: ranks always share the exact evaluation.")
    if s.output == "":
        raise UserError("--output cannot be empty: a run is always saved.")

    if s.pseudo_warmup == 1 and not s.selection:
        raise UserError("--pseudo_warmup 1 would never use the pool, unless --selection labels it.")
    if s.time_limit is not None:
        seconds_in(s.time_limit)
    _check_regression(s)
    solves_probe(request)
    options, betas = options_of(s.opt), beta_count(s.opt)
    cutmix = bool(s.cutmix or s.cutmix_minmax)
    warmup = s.warmup_epochs if s.warmup_steps is None else s.warmup_steps
    idle = [
        (not (s.mixup or cutmix), "mixup_prob mixup_mode", "it needs --mixup or --cutmix"),
        (not (s.mixup and cutmix), "mixup_switch_prob", "it needs both --mixup and --cutmix"),
        (not s.reprob, "remode recount resplit", "it needs --reprob"),
        (not s.teacher, "distill_type distill_alpha distill_temperature", "it needs --teacher"),
        (not s.teacher, "teacher_size", "it needs --teacher"),
        (
            bool(s.teacher) and request.task == "pretrain",
            " ".join(tagged("mae")),
            "with --teacher no pixels are rebuilt",
        ),
        (not s.contrast_weight, "contrast_temperature contrast_pool", "it needs --contrast_weight"),
        (not s.adversarial_weight, "discriminator_lr", "it needs --adversarial_weight"),
        (s.linear_probe, "unlabelled", "a probe cannot change the features; try --lora_rank"),
        (not s.unlabelled, " ".join(fields_of(SelfTrainingSettings)), "it needs --unlabelled"),
        (s.distill_type == "hard", "distill_temperature", "hard targets have no temperature"),
        (s.loss != "bce" and not s.multi_label, "pos_weight", "it needs --loss bce"),
        (s.sched != "step", "decay_epochs decay_rate", "it needs --sched step"),
        (not s.wandb, "wandb_project_name wandb_run_name", "it needs --wandb"),
        (not (s.wandb or s.tensorboard), "tags", "it needs --wandb or --tensorboard"),
        (bool(s.multi_label), "top_k class_parents", "it needs one label an image"),
        (s.sched == "constant", "min_lr", "--sched constant never lowers the learning rate"),
        (s.lr is not None and s.min_lr > s.lr, "min_lr", "it is above --lr"),
        (warmup == 0, "warmup_lr", "there is no warm-up"),
        (s.linear_probe, "freeze freeze_blocks lora_rank", "--linear_probe trains only the head"),
        (not s.lora_rank, "lora_full_blocks", "it needs --lora_rank"),
        (not (s.finetune or s.resume is not None), "reinitialise", "it needs --finetune"),
        (s.reinitialise, "lora_rank", "it would freeze a random backbone"),
        (s.linear_probe and s.layer_decay != 1, "layer_decay", "--linear_probe trains one layer"),
        (s.generated_data, "bands nodata ignore_labels multi_label", "it needs real data"),
        (s.generated_data, " ".join(fields_of(ReadingSettings)), "it needs real data"),
        (s.generated_data, "pages_as_bands", "it needs real data"),
        (bool(s.regression), "smoothing loss_weight top_k class_parents", "it needs classes"),
        (bool(s.fold and s.val_split), "val_split", "--fold chooses the validation images"),
        (bool(s.selection), "val_split fold max_val", "--selection chooses the images"),
        (s.generated_data, "selection", "it needs real data"),
        (bool(s.start_epoch), "time_limit", "--start_epoch continues a schedule of known length"),
        (s.compile_only, "time_limit", "--compile_only trains nothing"),
        (s.generated_data, "fold max_val test", "it needs real data"),
        (s.generated_data, "val_split max_labels", "generated data is made to fit the batch"),
        (True, " ".join(x for x in OPTIONS if x not in options), f"{s.opt} has no such option"),
        (len(s.betas or ()) != betas, "betas", f"{s.opt} takes {betas} of them"),
    ]
    for applies, names, reason in idle:
        if applies:
            request = request.without(names, reason)
    return request


def _check_regression(s: Settings) -> None:
    if s.loss and (s.loss == "mse") != bool(s.regression) and not s.eval:
        raise UserError(
            f"--loss {s.loss} is refused: --regression takes mse, and nothing else does."
        )
    for name, reason in (
        ("multi_label", "it takes one number an image"),
        ("teacher", "a teacher gives class probabilities"),
        (
            "unlabelled",
            "a number has no confidence to select by; pre-train on those images instead",
        ),
    ):
        if s.regression and getattr(s, name):
            raise UserError(f"--{name} is refused with --regression: {reason}.")


def for_backbone(request: Request, spec: ModelSpec, device: str) -> Request:
    """Set aside what a recipe brings for another kind of backbone, and refuse it if typed."""
    if spec.is_vit:
        return request.without("dropout", "our ViT has none; use --drop_path")
    if traits_of(device).needs_vit:
        raise UserError(
            f"the IPU pipelines only our own ViT, and this is {spec.backbone}. Use --device cuda "
            "or cpu; or a ViT, such as --finetune facebook/dinov2-small."
        )
    reason = f"it applies to our own ViT, and this is {spec.backbone}"
    request = request.without(" ".join([*tagged("vit"), "pipeline", "pipeline_ranks"]), reason)
    return request if spec.is_timm else request.without("drop_path grad_checkpointing", reason)


def for_device(request: Request, device: str) -> Request:
    """Set aside what a recipe brings for another device, and refuse it where it was typed."""
    return _for_ipu(request) if device == "ipu" else _for_native(request, device)


def _for_native(request: Request, device: str) -> Request:
    s = request.settings
    request = request.without(
        " ".join(fields_of(IpuSettings)), f"it applies to the IPU, and the device is {device}"
    )
    if s.pipeline_ranks == 1 and "pipeline" not in request.typed:
        request = request.without("pipeline", "")
    if "loss_scale" not in request.typed:  # A recipe's scale was tuned for the IPU.
        request = request.without("loss_scale", "")
    if s.precision in ("fp32", "bf16"):
        request = request.without("loss_scale", f"it needs fp16, and this run is {s.precision}")
    if not (s.compile or s.compile_only):
        request = request.without("cache_dir", "it needs --compile")
    if s.opt not in SEPARABLE:
        reason = f"we cannot vouch that timm's {s.opt} treats each parameter on its own"
        request = request.without("rts fsdp pipeline_ranks", reason)
    if request.settings.fsdp:
        request = request.without("rts", "--fsdp shards the optimizer's state already")
        request = request.without(
            "pipeline_ranks", "--fsdp and a pipeline are two ways to split a model"
        )
    return request


def _for_ipu(request: Request) -> Request:
    s = request.settings
    if s.opt not in IPU_OPTIMIZERS and not solves_probe(request):
        raise UserError(
            f"PopTorch has no {s.opt} optimizer. On the IPU, --opt takes "
            f"{', '.join(IPU_OPTIMIZERS)}; the recipe vit_base_linprobe probes with sgd."
        )
    refusals = {
        "clip_grad": _CANNOT_CLIP.get(s.opt),
        "adversarial_weight": s.opt != "adamw"
        and "an executable has one optimizer, and the discriminator's is adamw",
    }
    for name, reason in refusals.items():  # These change the maths, so they are never set aside.
        if reason and getattr(s, name):
            raise UserError(f"--{name} is refused on the IPU: {reason}. Use --device cuda or cpu.")
    if s.precision == "bf16":
        request = request.reduced("precision", "fp16", "the IPU has no bfloat16; use --half")
    for names, reason in (
        ("compile kernels", "PopTorch always compiles for the IPU"),
        ("dali", "DALI feeds a GPU"),
        ("fsdp", "an IPU splits a model by pipelining it over --ipus, and its state with --rts"),
        ("pipeline_ranks", "on the IPU, --ipus sets the devices of a pipeline"),
        ("grad_checkpointing", "an IPU pipeline always recomputes its blocks"),
        ("debug", "the IPU's backward pass runs outside autograd; reproduce with --device cpu"),
    ):
        request = request.without(names, reason)
    s = request.settings
    half = s.precision == "fp16" or (s.precision == "auto" and bool(s.half))
    if not half:
        names = "loss_scale use_als stochastic_rounding half_partials float32_accumulators"
        request = request.without(names, "it needs --half")
    if s.ipu_model:
        request = request.without("cache_dir", "the IPU Model has no executable cache")
        request = request.without("pod", "the IPU Model has one replica")
    return request.changed(precision="fp16" if half else "fp32")
