"""Our routes in `accuracy.py`, as the flags that a user would type."""

_DINOV2 = "--finetune facebook/dinov2-small --input_size {side}"

#: Flags of `pretrain`.
PRETRAININGS: "dict[str, str]" = {
    "mae": "--config fashion_pretrain --data_path {pool} --opt muon --epochs 20 --eval_freq 1000",
}
#: A pre-training, if any, and the flags of `finetune`.
ROUTES = {
    "probe": ("", f"{_DINOV2} --linear_probe"),
    "lora": ("", f"{_DINOV2} --lora_rank 8"),
    "full": ("", _DINOV2),
    "resnet18_full": ("", "--finetune timm/resnet18.a1_in1k --input_size {side}"),
    "cnn": ("", "--model cnn"),
    "cnn_self": ("", "--model cnn --unlabelled {pool}"),
    "vit": ("mae", "--config fashion_finetune --batch_size 32"),
    "vit_self": ("mae", "--config fashion_finetune --batch_size 32 --unlabelled {pool}"),
}
#: The routes for each data set and number of labels.
SUITE: "dict[tuple[str, int], tuple[str, ...]]" = {("elpv", 200): ("probe", "lora")}
