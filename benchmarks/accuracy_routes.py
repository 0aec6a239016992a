"""Our routes in `accuracy.py`, as the flags that a user would type."""

_DINOV2 = "--finetune facebook/dinov2-small --input_size {side}"
_MAE = "--config fashion_pretrain_muon --data_path {pool} --eval_freq 1000"

#: Flags of `pretrain`. The contrastive term doubles the cost of an epoch.
PRETRAININGS = {
    "mae": _MAE,
    "contrast": f"{_MAE} --contrast_weight 0.1 --epochs 10",
    "adversarial": f"{_MAE} --adversarial_weight 0.01",
}
#: A pre-training, if any, and the flags of `finetune`.
ROUTES = {
    "probe": ("", f"{_DINOV2} --linear_probe"),
    "lora": ("", f"{_DINOV2} --lora_rank 8"),
    "full": ("", _DINOV2),
    "resnet18_full": ("", "--finetune timm/resnet18.a1_in1k --input_size {side}"),
    "cnn": ("", "--model cnn"),
    "cnn_self": ("", "--model cnn --unlabelled {pool}"),
    "vit": ("mae", "--config fashion_finetune_muon"),
    "vit_self": ("mae", "--config fashion_finetune_muon --unlabelled {pool} --epochs 60"),
    **{f"{start}_probe": (start, "--linear_probe --pool grid") for start in PRETRAININGS},
}
#: The routes for each data set and number of labels. More epochs give labels alone equal time.
SUITE = {
    ("fashion", 500): (
        *("cnn --epochs 225", "cnn_self", "vit_self", "fit --weights none --time_limit 5m"),
        *(f"{start}_probe" for start in PRETRAININGS),
    ),
    ("fashion", 100): ("cnn --epochs 225", "cnn_self"),
    ("uneven", 500): ("cnn --epochs 125", "cnn_self --epochs 50"),
    ("elpv", 200): ("probe", "lora", "fit --time_limit 10m"),
    ("severity", 200): ("fit --time_limit 10m",),
}
