#!/bin/bash
# sbatch launch/multinode.slurm recipe=mine.yaml output_dir=/shared/runs/mine
# output_dir must be on a file system that all nodes share. Submitting the same command again resumes.
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# SIGTERM ten minutes before the limit, so that the run saves a checkpoint.
#SBATCH --signal=TERM@600
set -euo pipefail

export FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540  # otherwise the launcher kills the ranks 30 s after SIGTERM

srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file launch/zero3.yaml \
    --num_machines "$SLURM_NNODES" --machine_rank "$SLURM_NODEID" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$FIRST_NODE" --main_process_port 29500 \
    launch/grpo.py "$@"' _ "$@"
