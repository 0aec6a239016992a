#!/bin/bash
# Trains across time limits and pre-emptions. From the checkout, after `./run doctor` has set it up:
#
#   sbatch scripts/slurm.sbatch pretrain --config RECIPE --data_path DATA --output RUN
#
# Give your cluster's sizes, partition and account as options to sbatch, which override these.
#SBATCH --job-name=ipumae
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The warning goes to the ranks alone. This shell is signalled only when the job is being ended:
# by scancel, which must stand, or by a pre-emption, which SLURM requeues itself.
ended=no
trap 'ended=yes' TERM

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export MASTER_ADDR MASTER_PORT
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

srun "${PYTHON:-.venv/bin/python}" -m ipumae "$@"
code=$?

if [ "$code" -eq 143 ] && [ "$ended" = no ]; then
    echo "Saved and stopped; requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID" && exit 0
fi
exit "$code"
