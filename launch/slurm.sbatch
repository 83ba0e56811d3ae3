#!/usr/bin/env bash
# Submit from the repository's root. Arguments go to examples/train.py.
#   sbatch --nodes 4 launch/slurm.sbatch --tp 8 --text book.txt
#SBATCH --job-name=tpembed
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${MASTER_ADDR:-${nodes[0]}}
# A port for each job, since jobs can share a node.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Single quotes, so that each node reads its own SLURM_NODEID.
srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec launch/multi_node.sh "$@"' bash "$@"
