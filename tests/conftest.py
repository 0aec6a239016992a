import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
