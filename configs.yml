# Named recipes. Each starts from its task's default recipe, then its `base`, and lists only how
# it differs. A recipe says where its numbers come from and whether we ran it.

# The defaults, sized for a few thousand of your own images. The model, input size, batch and
# epochs are left out: they come from the weights, or else from the data.
default_pretrain:
  task: pretrain
  blr: 1.0e-3
  betas: [0.9, 0.95]

default_finetune:
  task: finetune
  blr: 2.0e-3
  min_lr: 1.0e-6
  drop_path: 0.1
  crop_scale: [0.35, 1.0]
  aa: rand-m7-mstd0.5-inc1

# Used for --linear_probe when no recipe is named. LARS scales each update to the head's norm,
# so the paper's peak learning rate serves for any batch.
default_linprobe:
  task: finetune
  linear_probe: true
  opt: lars
  lr: 6.4
  min_lr: 0.0
  weight_decay: 0.0
  layer_decay: 1.0
  drop_path: 0.0
  smoothing: 0.0
  aa: none

# Unless a recipe is named, these lie over default_finetune, in this order, where they apply.
# They were chosen with benchmarks/accuracy.py.

# Up to 10,000 labels. A crop may cut off the part that holds the answer.
default_few_labels:
  task: finetune
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]

# From published weights, with up to 10,000 labels.
default_published:
  task: finetune
  solve_head: true
  lr: 3.0e-5
  epochs: 10
  drop_path: 0.0
  aa: none

default_lora:
  task: finetune
  lr: 3.0e-4
  layer_decay: 1.0
  drop_path: 0.0

default_cnn:
  task: finetune
  opt: muon
  lr: 5.0e-3
  drop_path: 0.0
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]
  aa: none
  shift: 0.08
  tone: 0.4
  cutout: 0.4

# A tight crop, a change of tone or a cutout would change a count, an area or a brightness.
default_regression:
  task: finetune
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]
  aa: none
  tone: 0.0
  cutout: 0.0

# Smoke tests: seconds on a CPU.
tiny_pretrain:
  task: pretrain
  model: mae_vit_tiny_patch16
  <<: &tiny
    input_size: 32
    patch_size: 8
    in_chans: 3
    embed_dim: 64
    depth: 4
    num_heads: 4
    batch_size: 16
    gradient_accumulation_count: 1
    epochs: 2
    blr: 1.6e-2
    layer_decay: 1.0
  decoder_embed_dim: 32
  decoder_depth: 2
  decoder_num_heads: 4

tiny_finetune:
  task: finetune
  model: vit_tiny_patch16
  <<: *tiny
  global_pool: true
  drop_path: 0.0
  crop_scale: [0.9, 1.0]
  crop_ratio: [0.95, 1.05]
  aa: none

# The demo's model, for 28-pixel grey images. Run on two CPU cores; see docs/benchmarks.md.
fashion_pretrain:
  task: pretrain
  model: mae_vit_tiny_patch16
  <<: &fashion
    input_size: 28
    patch_size: 4
    in_chans: 1
    embed_dim: 64
    depth: 4
    num_heads: 4
    num_workers: 0
  decoder_embed_dim: 32
  decoder_depth: 1
  decoder_num_heads: 2
  norm_pix_loss: false
  batch_size: 128
  lr: 5.0e-3
  epochs: 30
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]

fashion_finetune:
  task: finetune
  model: vit_tiny_patch16
  <<: *fashion
  batch_size: 50
  lr: 3.0e-3
  epochs: 30
  crop_scale: [0.85, 1.0]
  crop_ratio: [0.95, 1.05]
  layer_decay: 1.0
  drop_path: 0.0
  aa: none

# The same model with Muon, and a head that sees where each feature is. Not for the IPU. Run on
# one CPU core; see docs/benchmarks.md.
fashion_pretrain_muon:
  base: fashion_pretrain
  opt: muon
  epochs: 20

fashion_finetune_muon:
  base: fashion_finetune
  opt: muon
  pool: grid
  batch_size: 32
  epochs: 40
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]

# The MAE paper's ImageNet recipes (He et al., 2021, appendix A). Not run to the end by us.
# They fix the global batch, so the accumulation follows the number of devices.
mae_base_pretrain:
  task: pretrain
  model: mae_vit_base_patch16
  input_size: 224
  norm_pix_loss: true
  batch_size: 64
  global_batch_size: 4096
  blr: 1.5e-4
  epochs: 1600
  warmup_epochs: 40

mae_large_pretrain:
  base: mae_base_pretrain
  model: mae_vit_large_patch16

mae_huge_pretrain:
  base: mae_base_pretrain
  model: mae_vit_huge_patch14
  batch_size: 32

mae_base_finetune:
  task: finetune
  model: vit_base_patch16
  input_size: 224
  global_pool: true
  batch_size: 32
  global_batch_size: 1024
  blr: 5.0e-4
  layer_decay: 0.65
  epochs: 100
  warmup_epochs: 5
  crop_scale: [0.08, 1.0]
  aa: rand-m9-mstd0.5-inc1
  reprob: 0.25
  mixup: 0.8
  cutmix: 1.0

mae_large_finetune:
  base: mae_base_finetune
  model: vit_large_patch16
  blr: 1.0e-3
  layer_decay: 0.75
  drop_path: 0.2
  epochs: 50

mae_huge_finetune:
  base: mae_large_finetune
  model: vit_huge_patch14
  batch_size: 16
  drop_path: 0.3

mae_base_linprobe:
  base: default_linprobe
  model: vit_base_patch16
  input_size: 224
  global_pool: false
  batch_size: 512
  global_batch_size: 16384
  blr: 0.1
  epochs: 90
  warmup_epochs: 10
  crop_scale: [0.08, 1.0]

mae_large_linprobe:
  base: mae_base_linprobe
  model: vit_large_patch16
  epochs: 50

mae_huge_linprobe:
  base: mae_large_linprobe
  model: vit_huge_patch14

# A cheaper pre-training, which is not the paper's: a thin decoder, more masking, and two crops
# from each decode. Not run on ImageNet; docs/benchmarks.md measures the idea at a small scale.
mae_base_pretrain_cheap:
  base: mae_base_pretrain
  decoder_embed_dim: 256
  decoder_depth: 2
  decoder_num_heads: 8
  mask_ratio: 0.85
  crops_per_image: 2
  epochs: 800
  warmup_epochs: 20

# The settings that Graphcore publishes for ViT-B on a Pod16 and a Pod64. Not run on an IPU by us.
vit_base_pod16:
  base: mae_base_pretrain
  device: ipu
  gelu_type: tanh
  batch_size: 6
  gradient_accumulation_count: 172
  replica: 4
  ipus: 4
  pipeline: [3, 3, 3, 3, 2, 2, 2, 2]
  half: true
  loss_scale: 8388608
  optimizer_step: 10
  rts: true
  num_workers: 48
  saveckp_freq: 4
  eval_freq: 20 # Each validation swaps the IPUs' programs twice.

vit_base_pod64:
  base: vit_base_pod16
  gradient_accumulation_count: 43
  replica: 16
  rts: false
  num_workers: 64

vit_base_finetune:
  base: mae_base_finetune
  device: ipu
  batch_size: 8
  gradient_accumulation_count: 256
  replica: 4
  ipus: 4
  pipeline: [3, 3, 3, 3]
  half: true
  loss_scale: 1024
  float32_accumulators: true
  rts: true
  memory_proportion: 0.12
  num_workers: 64
  rebatched_worker_size: 256
  saveckp_freq: 4
  eval_freq: 4

# Planned from the memory estimate, and not run. The planner chooses their stages.
vit_large_pod64:
  base: vit_base_pod16
  model: mae_vit_large_patch16
  batch_size: 4
  gradient_accumulation_count: 128
  replica: 8
  ipus: 8

vit_huge_pod64:
  base: vit_large_pod64
  model: mae_vit_huge_patch14
  batch_size: 2
  gradient_accumulation_count: 512
  replica: 4
  ipus: 16

vit_large_finetune:
  base: mae_large_finetune
  <<: &planned_finetune
    device: ipu
    half: true
    rts: true
    num_workers: 64
    eval_freq: 2
  batch_size: 4
  gradient_accumulation_count: 32
  replica: 8
  ipus: 8

vit_huge_finetune:
  base: mae_huge_finetune
  <<: *planned_finetune
  batch_size: 2
  gradient_accumulation_count: 128
  replica: 4
  ipus: 16

# Planned, and not run. PopTorch has no LARS, so this probe uses SGD with momentum, at the learning
# rate that is usual for linear probes. The head normalises over the micro-batch of 16.
vit_base_linprobe:
  base: mae_base_linprobe
  <<: *planned_finetune
  opt: sgd
  blr: 0.01
  rts: false
  batch_size: 16
  gradient_accumulation_count: 64
  replica: 4
  ipus: 4

# For a few thousand labels on a Pod16. Planned, and not run.
dinov2_base_lora:
  base: default_lora
  <<: *planned_finetune
  finetune: facebook/dinov2-base
  input_size: 224
  lora_rank: 8
  solve_head: true
  epochs: 20
  crop_scale: [0.7, 1.0]
  aa: none
  rts: false
  batch_size: 2
  gradient_accumulation_count: 8
  replica: 8
  ipus: 2
  num_workers: 32
  eval_freq: 5

# The same, by self-training: add --finetune WEIGHTS and --unlabelled PATH. Each labelled image
# brings two unlabelled ones, so the IPUs see micro-batches of 6.
vit_base_self_training:
  task: finetune
  <<: *planned_finetune
  model: vit_base_patch16
  input_size: 224
  blr: 1.0e-3
  pseudo_round: 200 # Each round swaps the IPUs' programs twice.
  batch_size: 2
  gradient_accumulation_count: 16
  replica: 4
  ipus: 4
  eval_freq: 10
