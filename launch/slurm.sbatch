#!/usr/bin/env bash
# One launcher a node, one rank a GPU:  sbatch launch/slurm.sbatch script.py args
# For an FSDP script:                   sbatch launch/slurm.sbatch --fuse script.py args
#SBATCH --job-name=liger-dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

exec srun --kill-on-bad-exit=1 "${PYTHON:-python3}" -m liger_dist run \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d \
    --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" \
    --rdzv-id "$SLURM_JOB_ID" \
    "$@"
