#!/bin/bash
# Train on two nodes of a Slurm cluster. This script has not been run under Slurm.
#
# Submit it from a folder that all nodes share, with video-opd's environment active:
#
#     sbatch examples/train.slurm --student STUDENT --teacher TEACHER --data train.jsonl \
#         --videos videos/ --out runs/two-nodes --batch-size 32 --shard-student --shard-teacher
#
# After a time limit, a preemption or a failed node, the same command resumes.

#SBATCH --job-name=video-opd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00

# torchrun gets SIGTERM ten minutes before the time limit, and the run then saves a checkpoint.
#SBATCH --signal=TERM@600

set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Each node runs one torchrun, which starts a process for each of its GPUs.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --shutdown-timeout 540 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m video_opd train "$@"
