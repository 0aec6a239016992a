"""Every setting of `pretrain` and `finetune`. A class's first line titles its part of the help.

Annotations here are evaluated on Python 3.8, so they spell out `Optional` and `Tuple`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Optional, Tuple

from .fields import fields_of, setting

MAX_PIXELS = 1_000_000_000
DEVICES = ("auto", "ipu", "cuda", "cpu")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
METRICS = (
    *("acc1", "acc5", "balanced_acc", "macro_f1", "auroc", "map", "parent_acc", "loss", "ece"),
    *("rmse", "mae", "r2", "spearman"),
)

SOURCES = "a folder, a table, Parquet, .npz, .zip, tar shards or a pack"
WEIGHTS = "our file or run folder, a hub name or folder, a URL, or a .pth"
PAGES = "take a TIFF's equal pages as the bands of one image"

POSITIVE = "(0, inf)"
NOT_NEGATIVE = "[0, inf)"
FRACTION = "[0, 1)"
PROBABILITY = "[0, 1]"
SEEDS = "[0, 4294967296)"

TAGS = {
    "placement": "says where and how weights run, when they are not trained",
    "scoring": "is read by --eval",
    "feeding": "changes how given weights are fed, and not their tensors",
    "reading": "says how `fit`, `label` and `review` read labelled images",
    "device": "says where those three run their networks",
    "fit": "is passed by `fit` to each of its runs",
    "settled": "is worked out when a run begins, if unset, and stands when it resumes",
    "uncompared": "may differ in a resume, since only what it leads to is compared",
    "length": "is chosen by --time_limit",
    "vit": "applies only to our own ViT",
    "mae": "applies only where pixels are rebuilt",
    "graph": "shapes every compiled IPU program",
    "training_graph": "shapes a compiled IPU program that trains",
}

movable = partial(setting, movable=True)
pretraining = partial(setting, only="pretrain")
finetuning = partial(setting, only="finetune")

Ints = Optional[Tuple[int, ...]]
Floats = Optional[Tuple[float, ...]]


@dataclass(frozen=True)
class ModelSettings:
    """Model. What is unset comes from --finetune, then from --model, then from the data."""

    model: Optional[str] = setting(
        None,
        "mae_vit_{tiny,small,base,large}_patch16 or mae_vit_huge_patch14, with no mae_ to "
        "classify; cnn, for images of 64 pixels or fewer; or timm:NAME",
        tags="scoring uncompared",
    )
    finetune: Optional[str] = setting(
        None,
        "weights to start from: our file or run folder, a hub name or folder, a URL, a .pth",
        tags="settled",
    )
    reinitialise: bool = setting(False, "take only the network and preprocessing of --finetune")
    input_size: Ints = setting(
        None, "one side, or height and width", count=(1, 2), within=POSITIVE, tags="feeding"
    )
    patch_size: Optional[int] = setting(
        None, "side of a patch, in pixels", within=POSITIVE, tags="vit"
    )
    in_chans: Optional[int] = setting(
        None, "channels of the model's input", within="(0, 1e5]", tags="feeding"
    )
    embed_dim: Optional[int] = setting(None, "width of the encoder", within=POSITIVE, tags="vit")
    depth: Optional[int] = setting(None, "blocks in the encoder", within="(0, 1000]", tags="vit")
    num_heads: Optional[int] = setting(
        None, "attention heads in the encoder", within=POSITIVE, tags="vit"
    )
    decoder_embed_dim: Optional[int] = pretraining(
        None, "width of the decoder", within=POSITIVE, tags="mae"
    )
    decoder_depth: Optional[int] = pretraining(
        None, "blocks in the decoder", within="(0, 1000]", tags="mae"
    )
    decoder_num_heads: Optional[int] = pretraining(
        None, "heads in the decoder", within=POSITIVE, tags="mae"
    )
    gelu_type: Optional[str] = setting(
        None, "exact or tanh GELU; else erf", choices=("erf", "tanh"), tags="vit feeding"
    )
    mask_ratio: Optional[float] = pretraining(
        None, "share of patches that are hidden; else 0.75", within="(0, 1)", tags="mae"
    )
    norm_pix_loss: Optional[bool] = pretraining(
        None,
        "normalise each target patch by its own mean and standard deviation; else on",
        tags="mae",
    )
    global_pool: Optional[bool] = finetuning(
        None, "classify the mean of the patches; else on", tags="vit"
    )
    cls_token: Optional[bool] = finetuning(
        None, "classify the class token instead", tags="scoring uncompared vit"
    )
    pool: Optional[str] = finetuning(
        None,
        "classify the patches' mean after the norm; that beside the class token, as DINOv2 does; "
        "or the means of 3 x 3 regions",
        choices=("mean", "both", "grid"),
        tags="vit",
    )
    nb_classes: Optional[int] = finetuning(
        None,
        "number of classes, which is checked against the data",
        within="(0, 1e7]",
        tags="scoring",
    )
    drop_path: float = setting(0.0, "chance of dropping the last block's branches", within=FRACTION)
    dropout: float = setting(0.0, "dropout before the head of a CNN or timm model", within=FRACTION)
    linear_probe: bool = finetuning(
        False, "train only a normalised linear head", tags="training_graph"
    )
    solve_head: Optional[bool] = finetuning(
        None,
        "fit the head to frozen features by ridge regression; else on up to 10,000 images, "
        "for a probe or from published weights",
    )
    lora_rank: Optional[int] = setting(
        None,
        "freeze the backbone, and train adapters of this rank",
        within=POSITIVE,
        tags="training_graph",
    )
    lora_full_blocks: int = setting(
        0, "last blocks that LoRA leaves to train", within=NOT_NEGATIVE, tags="training_graph"
    )
    freeze: Tuple[str, ...] = setting(
        (), "parameters to hold fixed, by name or pattern: 'blocks.0.*'", tags="training_graph"
    )
    freeze_blocks: int = setting(
        0,
        "hold the embedding and this many first blocks fixed",
        within=NOT_NEGATIVE,
        tags="training_graph",
    )


@dataclass(frozen=True)
class DataSettings:
    """Data."""

    data_path: Optional[str] = movable(None, SOURCES, tags="scoring")
    generated_data: bool = setting(
        False, "train on random images, to test a set-up", tags="scoring"
    )
    seed: int = setting(0, "seed of every random choice", within=SEEDS, tags="scoring reading")
    val_split: Optional[float] = setting(
        None,
        "share held out when the data has no validation split; else 0.1, or 0 to pre-train",
        within=FRACTION,
        tags="scoring",
    )
    split_seed: Optional[int] = setting(
        None, "seed of the held-out split alone; else --seed", within=SEEDS, tags="scoring"
    )
    fold: Optional[int] = finetuning(
        None, "validate on this one of five folds of the training images", within="[1, 5]"
    )
    max_val: Optional[int] = finetuning(
        None, "validate on only this many images, drawn evenly by class share", within=POSITIVE
    )
    max_labels: Optional[int] = finetuning(
        None,
        "train on only this many images, drawn evenly by class share",
        within=POSITIVE,
        tags="fit",
    )
    selection: Optional[str] = movable(
        None, "a file of a fit's stages/: the images to train on, and the pool's soft targets"
    )
    multi_label: Optional[bool] = finetuning(
        None,
        "an image may have several labels; else if the data has lists or class columns",
        tags="reading",
    )
    regression: Optional[bool] = finetuning(
        None, "the label is a number, of any scale", tags="reading"
    )
    ignore_labels: Tuple[str, ...] = finetuning(
        (), "labels that add nothing to loss or scores", tags="scoring reading"
    )
    bands: Ints = setting(
        None,
        "bands to read from each file, counted from 0",
        within=NOT_NEGATIVE,
        tags="reading feeding",
    )
    pages_as_bands: Optional[bool] = setting(None, PAGES, tags="reading feeding")
    nodata: Optional[float] = setting(
        None, "pixel value that marks no data, as NaN always does", tags="reading feeding"
    )
    mean: Floats = setting(
        None, "mean of each channel, on a scale of 0 to 1", tags="settled feeding"
    )
    std: Floats = setting(
        None, "standard deviation of each channel", within=POSITIVE, tags="settled feeding"
    )
    pixel_type: Optional[str] = setting(
        None,
        "the type of a batch's pixels; else float32 for files of over 8 bits",
        choices=("uint8", "float32"),
        tags="scoring settled graph",
    )
    crop_pct: Optional[float] = setting(
        None,
        "share of the image that evaluation keeps, 1 for no crop; else 0.875",
        within="(0, 1]",
        tags="feeding",
    )
    fast_decode: bool = setting(
        True, "decode a JPEG at the smallest scale that covers the crop", tags="scoring"
    )
    max_pixels: int = movable(
        MAX_PIXELS, "refuse an image larger than this", within=POSITIVE, tags="scoring reading"
    )
    max_bad_fraction: float = movable(
        0.1, "stop when more than this share of files is unreadable", within=PROBABILITY, tags="fit"
    )
    num_workers: Optional[int] = movable(
        None,
        "loader processes for each rank; else by the free cores",
        within=NOT_NEGATIVE,
        tags="placement device",
    )
    async_type: Optional[str] = movable(
        None,
        "load on demand, ahead, or ahead in small chunks; else rebatch where there are workers",
        choices=("normal", "async", "rebatch"),
    )
    rebatched_worker_size: Optional[int] = movable(
        None, "images that a worker loads at a time in rebatch mode; even", within=POSITIVE
    )


@dataclass(frozen=True)
class ReadingSettings:
    """Tables and files. A column is given by its heading, or by its position from 1."""

    path_column: Optional[str] = setting(None, "the images' column; else the one that names files")
    label_column: Tuple[str, ...] = setting((), "the labels' column, or one column for each class")
    group_column: Optional[str] = setting(
        None,
        "rows to keep in one split; else a column such as patient_id. The word none takes none",
        none_is_word=True,
    )
    split_column: Optional[str] = setting(
        None,
        "holds train, val or test, or yes and no; else a column such as is_valid. The word none "
        "takes none",
        none_is_word=True,
    )
    image_root: Optional[str] = movable(None, "where a table's images are; else beside it")
    label_separator: Optional[str] = setting(
        None, "what separates the labels of one cell; the word space for a space"
    )
    ignore_files: Tuple[str, ...] = setting(
        (), "images or folders to leave out, by name or pattern. The word none keeps even masks"
    )
    retry_seconds: float = movable(
        60.0, "how long a read is retried while storage is away", within=NOT_NEGATIVE
    )


@dataclass(frozen=True)
class AugmentSettings:
    """Augmentation."""

    crop_scale: Tuple[float, ...] = setting(
        (0.2, 1.0), "least and most of the area that a crop covers", count=(2,), within="(0, 1]"
    )
    crop_ratio: Tuple[float, ...] = setting(
        (3 / 4, 4 / 3), "least and most stretch of a crop's shape", count=(2,), within=POSITIVE
    )
    crop_shape: str = setting(
        "input", "whose proportions a crop has, before that stretch", choices=("input", "image")
    )
    hflip: float = setting(0.5, "chance of a horizontal flip", within=PROBABILITY, tags="fit")
    vflip: float = setting(0.0, "chance of a vertical flip", within=PROBABILITY, tags="fit")
    rot90: bool = setting(False, "turn by a random number of quarters", tags="fit")
    shift: float = setting(0.0, "move by up to this share of each side", within="[0, 0.5]")
    tone: float = setting(
        0.0, "strength of random gamma and gain, for any bands", within=PROBABILITY
    )
    cutout: float = setting(0.0, "blank a box of this share of each side", within=FRACTION)
    aa: str = setting("none", "a timm policy such as rand-m9-mstd0.5-inc1, or none")
    color_jitter: Optional[float] = setting(0.0, "strength of colour jitter", within=NOT_NEGATIVE)
    reprob: float = setting(0.0, "chance of random erasing", within=PROBABILITY)
    remode: str = setting("pixel", "what fills an erased box", choices=("pixel", "rand", "const"))
    recount: int = setting(1, "most boxes erased in one image", within=POSITIVE)
    resplit: bool = setting(False, "leave the first half of each global batch unerased")
    crops_per_image: int = pretraining(
        1, "crops taken from each decoded image; an epoch grows by this factor", within=POSITIVE
    )
    mixup: float = finetuning(0.0, "mixup's alpha; 0 is off", within=NOT_NEGATIVE)
    cutmix: float = finetuning(0.0, "cutmix's alpha; 0 is off", within=NOT_NEGATIVE)
    cutmix_minmax: Floats = finetuning(
        None, "least and most side of a cutmix box, in place of alpha", count=(2,), within="(0, 1]"
    )
    mixup_prob: float = finetuning(1.0, "chance of mixing at all", within=PROBABILITY)
    mixup_switch_prob: float = finetuning(
        0.5, "chance of cutmix when both are on", within=PROBABILITY
    )
    mixup_mode: str = finetuning(
        "batch", "draw for each update, pair or image", choices=("batch", "pair", "elem")
    )


@dataclass(frozen=True)
class LossSettings:
    """Loss."""

    loss: Optional[str] = finetuning(
        None,
        "the criterion; else ce, bce with --multi_label, or mse with --regression",
        choices=("ce", "baikal", "bce", "mse"),
        tags="training_graph",
    )
    smoothing: float = finetuning(0.1, "label smoothing", within=FRACTION)
    loss_weight: str = finetuning(
        "none", "weigh classes by their rarity", choices=("none", "linear", "log", "sqrt")
    )
    pos_weight: Floats = finetuning(
        None, "weight of positives in bce: one value, or one for each class", within=POSITIVE
    )
    teacher: Optional[str] = setting(
        None, "WEIGHTS to distil: finetune learns their classes, and pretrain their features"
    )
    teacher_size: Optional[int] = pretraining(
        None,
        "side of the teacher's input; else the student's, from 112 up to its own",
        within=POSITIVE,
    )
    distill_type: str = finetuning(
        "soft", "learn the teacher's probabilities or its top class", choices=("soft", "hard")
    )
    distill_alpha: float = finetuning(0.5, "the teacher's share of the loss", within="(0, 1]")
    distill_temperature: float = finetuning(1.0, "temperature of soft targets", within=POSITIVE)
    contrast_weight: float = pretraining(
        0.0, "weight of a contrastive term over two views of each image", within=NOT_NEGATIVE
    )
    contrast_temperature: float = pretraining(0.2, "its temperature", within=POSITIVE)
    contrast_pool: Optional[int] = pretraining(
        None,
        "images that are contrasted: a micro-batch from each replica",
        within="[2, inf)",
        tags="settled",
    )
    adversarial_weight: float = pretraining(
        0.0,
        "weight of a discriminator's verdict on the rebuilt patches",
        within=NOT_NEGATIVE,
        tags="mae",
    )
    discriminator_lr: float = pretraining(
        2e-4, "the discriminator's learning rate", within=POSITIVE
    )


@dataclass(frozen=True)
class SelfTrainingSettings:
    """Self-training."""

    unlabelled: Optional[str] = finetuning(
        None, "also learn from these images", movable=True, aliases=("unlabeled",)
    )
    unlabelled_ratio: int = finetuning(2, "such images for each labelled one", within=POSITIVE)
    unlabelled_weight: float = finetuning(1.0, "weight of their loss", within=POSITIVE)
    strong_augment: float = finetuning(
        1.0, "strength of the shift, tone and cutout that they get", within="[0, 2]"
    )
    pseudo_threshold: Optional[float] = finetuning(
        None,
        "least probability of a pseudo-label; else two thirds from chance to 1",
        within="(0, 1)",
    )
    pseudo_warmup: float = finetuning(
        0.1,
        "share of the run before the first round: on the labels, and on --selection's targets",
        within=PROBABILITY,
    )
    pseudo_round: Optional[int] = finetuning(
        None,
        "updates between labellings; else a fiftieth of the run (IPU: an eighth), and 10 or more",
        within=POSITIVE,
    )
    pseudo_decay: float = finetuning(
        0.5, "share of its weights that the teacher keeps from round to round", within=FRACTION
    )


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer and schedule."""

    epochs: Optional[int] = setting(
        None, "passes over the data; else by its size", within=POSITIVE, tags="settled length"
    )
    time_limit: Optional[str] = movable(
        None, "choose the length so that the run ends in this time: 90s, 15m or 2h"
    )
    start_epoch: int = setting(0, "start a new run at this epoch's schedule", within=NOT_NEGATIVE)
    epoch_fraction: float = setting(
        1.0, "share of the data that an epoch visits", within="(0, 1]", tags="length"
    )
    opt: str = setting(
        "adamw",
        "adamw, adam, sgd, rmsprop, lamb, lars, lion, adadelta, or another of timm's",
        tags="training_graph",
    )
    betas: Floats = setting(None, "else the optimizer's own", count=(2, 3), within=FRACTION)
    opt_eps: Optional[float] = setting(
        None, "epsilon; else the optimizer's own", within=POSITIVE, aliases=("eps",)
    )
    momentum: Optional[float] = setting(None, "else 0.9 where there is one", within=FRACTION)
    nesterov: bool = setting(False, "Nesterov momentum")
    weight_decay: float = setting(0.05, "never on biases, norms or tokens", within=NOT_NEGATIVE)
    layer_decay: Optional[float] = setting(
        None,
        "learning-rate factor for each layer down; else 0.75 to fine-tune weights, or 1",
        within="(0, 1]",
        tags="settled",
    )
    clip_grad: Optional[float] = setting(
        None, "largest gradient norm", within=POSITIVE, tags="training_graph"
    )
    blr: float = setting(
        1e-3, "peak learning rate for a global batch of 256", within=NOT_NEGATIVE, tags="uncompared"
    )
    lr: Optional[float] = setting(
        None, "peak learning rate, in place of --blr", within=NOT_NEGATIVE
    )
    sched: str = setting("cosine", "the schedule", choices=("cosine", "linear", "step", "constant"))
    warmup_epochs: Optional[float] = setting(
        None, "epochs of warm-up; else a twentieth of the run", within=NOT_NEGATIVE, tags="length"
    )
    warmup_steps: Optional[int] = setting(
        None, "warm-up in updates instead", within=NOT_NEGATIVE, tags="length"
    )
    warmup_lr: float = setting(0.0, "learning rate at the start of warm-up", within=NOT_NEGATIVE)
    min_lr: float = setting(0.0, "least learning rate after warm-up", within=NOT_NEGATIVE)
    decay_epochs: float = setting(
        30.0, "epochs between drops of --sched step", within=POSITIVE, tags="length"
    )
    decay_rate: float = setting(0.1, "factor of each drop of --sched step", within="(0, 1]")
    optimizer_step: int = setting(
        1, "updates for which a learning rate is held", within=POSITIVE, tags="uncompared"
    )
    ema_decay: Optional[float] = setting(None, "also keep an average of weights", within="(0, 1)")
    max_skips: int = movable(
        10, "non-finite updates in a row that end the run with exit 3", within=POSITIVE
    )


@dataclass(frozen=True)
class DeviceSettings:
    """Batch and devices."""

    device: str = movable(
        "auto", "auto is the IPU, else CUDA, else the CPU", choices=DEVICES, tags="placement device"
    )
    batch_size: Optional[int] = movable(
        None,
        "micro-batch of one replica; else by the data's size and a GPU's free memory",
        within="(0, 1e9]",
        tags="placement graph",
    )
    gradient_accumulation_count: Optional[int] = movable(
        None,
        "micro-batches in an update; else the least",
        within="(0, 1e9]",
        aliases=("accum_iter",),
        tags="training_graph",
    )
    global_batch_size: Optional[int] = setting(
        None,
        "images in an update, from which the accumulation follows",
        within="(0, 1e9]",
        tags="settled",
    )
    replica: Optional[int] = movable(
        None, "all replicas; else one a rank", within="(0, 1e4]", tags="placement device graph"
    )
    device_iterations: int = movable(
        1, "updates in one call to the IPU", within=POSITIVE, tags="training_graph"
    )
    precision: str = movable(
        "auto",
        "auto is the fastest that is safe",
        choices=PRECISIONS,
        tags="placement device graph",
    )
    half: Optional[bool] = movable(
        None, "the device's best 16-bit type; --no_half is float32", tags="placement device"
    )
    loss_scale: Optional[float] = movable(
        None,
        "a fixed loss scale for fp16; else 1024 on the IPU (up to 2^18 for an MAE), else dynamic",
        within=POSITIVE,
    )
    pipeline: Ints = movable(
        None,
        "blocks in each stage, the encoder's then the decoder's; else planned",
        within=POSITIVE,
        tags="placement graph",
    )
    pipeline_ranks: int = movable(
        1, "CPU or CUDA ranks that share one replica as a pipeline", within="(0, 1e4]"
    )
    rts: bool = movable(False, "shard the optimizer's state over replicas", tags="training_graph")
    fsdp: bool = movable(False, "shard weights, gradients and optimizer state over the ranks")
    grad_checkpointing: bool = movable(False, "recompute each block's activations to save memory")
    kernels: str = movable(
        "auto",
        "zen is our CPU code for training; auto takes it where it is faster than torch's",
        choices=("auto", "torch", "zen"),
    )
    compile: Optional[bool] = movable(None, "use torch.compile; else in long CUDA runs")
    dali: bool = movable(
        False, "decode and crop training JPEGs with NVIDIA DALI, on the GPU if any"
    )
    compile_only: bool = movable(
        False, "fill the compilation cache and exit; needs no data", tags="placement"
    )
    cache_dir: Optional[str] = movable(
        None,
        "the compilation cache; else torch's own, or for the IPU under ~/.cache/ipumae",
        tags="placement device",
    )
    timeout: float = movable(
        1800.0,
        "seconds to wait for a silent rank or loader worker",
        within=POSITIVE,
        tags="placement device",
    )
    local_rank: Optional[int] = movable(
        None, "set by launchers", within=NOT_NEGATIVE, tags="scoring uncompared"
    )


@dataclass(frozen=True)
class IpuSettings:
    """IPU only."""

    ipus: Optional[int] = movable(
        None, "IPUs in one replica; else planned", within="(0, 1e4]", tags="placement device graph"
    )
    pod: Optional[int] = movable(
        None,
        "IPUs to plan for; else the partition's, or 16 where there is none",
        within="(0, 1e4]",
        tags="device",
    )
    use_als: bool = movable(False, "automatic loss scaling", tags="training_graph")
    stochastic_rounding: bool = movable(
        True, "round fp16 training stochastically", tags="training_graph"
    )
    half_partials: bool = movable(True, "sum fp16 matmuls in fp16", tags="training_graph")
    float32_accumulators: bool = movable(
        False, "accumulate fp16 gradients in float32", tags="training_graph"
    )
    offload_optimizer: bool = movable(
        False, "keep the optimizer's state in streaming memory", tags="training_graph"
    )
    memory_proportion: Tuple[float, ...] = movable(
        (0.15,),
        "temporary memory share: one value, or one for each IPU",
        within="(0, 1]",
        tags="placement graph",
    )
    ipu_model: bool = movable(False, "run on the IPU Model simulator", tags="placement device")
    snapshot_steps: int = movable(
        200, "updates between the host copies that undo a non-finite call", within=POSITIVE
    )


@dataclass(frozen=True)
class ScoreSettings:
    """Evaluation."""

    eval: bool = finetuning(
        False, "only score --resume WEIGHTS on the validation split", tags="scoring"
    )
    test: bool = finetuning(True, "score the test split when training ends", movable=True)
    dist_eval: bool = movable(
        True, "always so: ranks share the evaluation, which is exact", tags="scoring"
    )
    eval_freq: int = movable(1, "epochs between evaluations", within=POSITIVE, tags="length")
    best_metric: Optional[str] = finetuning(
        None, "the score that picks the best weights; else acc1, or map", choices=METRICS
    )
    early_stopping: Optional[int] = finetuning(
        None, "stop after this many evaluations with no new best", within=POSITIVE
    )
    top_k: Tuple[int, ...] = finetuning(
        (1, 5), "the k of each top-k accuracy", within=POSITIVE, movable=True, tags="scoring"
    )
    class_parents: Optional[str] = finetuning(
        None, "a CSV file of class and parent, for accuracy by parent", movable=True, tags="scoring"
    )
    probe_data: Optional[str] = pretraining(
        None, "a small labelled set to probe the features on at each evaluation", movable=True
    )


@dataclass(frozen=True)
class RunSettings:
    """Run."""

    config: Optional[str] = movable(
        None, "a recipe's name, or a YAML file", tags="scoring uncompared"
    )
    auto_defaults: bool = movable(
        True,
        "let unset settings follow the start and the data; named recipes turn this off",
        tags="uncompared",
    )
    output: Optional[str] = movable(
        None,
        "the run's folder; else runs/ and the recipe's name",
        aliases=("output_dir",),
        tags="scoring uncompared",
    )
    resume: Optional[str] = movable(
        None,
        "a checkpoint or run folder to go on from; --output resumes without it",
        bare="",
        tags="scoring uncompared",
    )
    max_steps: Optional[int] = movable(
        None, "stop after this update; a later call goes on", within=POSITIVE
    )
    dry_run: bool = movable(False, "check the settings, print the plan and exit", tags="scoring")
    accept_changed_data: bool = movable(
        False, "resume at the same step although some of the data's files have changed"
    )
    saveckp_freq: Optional[int] = movable(
        None,
        "epochs between checkpoints, 0 for never; else each epoch that keeps saving under 5% of "
        "the time",
        within=NOT_NEGATIVE,
    )
    save_steps: Optional[int] = movable(None, "updates between checkpoints", within=POSITIVE)
    save_minutes: float = movable(30.0, "most minutes between checkpoints", within=POSITIVE)
    keep_checkpoints: int = movable(3, "checkpoints to keep", within=POSITIVE)
    log: str = movable("log.txt", "name of the text log in the run's folder", tags="scoring")
    print_freq: int = movable(10, "updates between training records", within=POSITIVE)
    wandb: bool = movable(False, "log to Weights & Biases", tags="scoring")
    wandb_project_name: str = movable("ipumae", "the W&B project", tags="scoring")
    wandb_run_name: Optional[str] = movable(
        None, "the W&B run's name; else the folder's", tags="scoring"
    )
    tensorboard: bool = movable(False, "log to the run's tensorboard/ folder", tags="scoring")
    tags: Tuple[str, ...] = movable(
        (), "tags for W&B and TensorBoard", aliases=("wandb_tags",), tags="scoring"
    )
    debug: bool = movable(False, "stop at the operator that makes a gradient NaN; slow")


@dataclass(frozen=True)
class Settings(
    RunSettings,
    ModelSettings,
    DataSettings,
    ReadingSettings,
    AugmentSettings,
    LossSettings,
    SelfTrainingSettings,
    OptimizerSettings,
    DeviceSettings,
    IpuSettings,
    ScoreSettings,
):
    """All the settings of this command."""


def tagged(*tags: str) -> Tuple[str, ...]:
    """The names of the settings that have any of these `TAGS`."""
    assert TAGS.keys() >= set(tags)
    fields = fields_of(Settings).values()
    return tuple(x.name for x in fields if set(x.rule.tags.split()) & set(tags))
