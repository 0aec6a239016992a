"""Flags of Graphcore's MAE application and of facebookresearch/mae that we lack, and what to do."""

_ADVICE = {
    "remap_so": "is not needed: there are no custom operators. Leave it out.",
    "sequence_length": "follows from --input_size and --patch_size. Leave it out.",
    "checkpoint": (
        "is not needed: the same command resumes from OUTPUT/checkpoints. To start from a .pth "
        "file, pass it as --finetune."
    ),
    "log_dir": "is not needed: --tensorboard writes to OUTPUT/tensorboard.",
    "pin_mem no_pin_mem": "is not needed: batches for a GPU are always pinned. Leave it out.",
    "job_dir": "is called --output here.",
    "world_size dist_url dist_on_itp nodes ngpus partition use_volta32 comment": (
        "belongs to a launcher. Start the job with torchrun, mpirun, srun or poprun, as "
        "docs/gpu.md shows."
    ),
}
FOREIGN = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
