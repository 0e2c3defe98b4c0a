#!/bin/bash
# Two hosts of eight GPUs: tp within each host, pp across them.   sbatch examples/slurm.sbatch MODEL
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=00:30:00
set -eu

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_host:29500" \
    examples/generate.py --model "$1" --tp "$SLURM_GPUS_ON_NODE" --pp "$SLURM_NNODES"
