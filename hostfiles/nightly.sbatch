#!/bin/bash
# A nightly run on one Slurm node: sbatch hostfiles/nightly.sbatch [MANIFESTS [BACKEND [FLAG...]]]
#SBATCH --job-name=tpgate
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# --mem=0 asks for all the node's memory, since a cluster's default is often too little to load a model.
# To share the node, ask for twice the size of the largest checkpoint and 4G for each rank.
# The deadline leaves time to write the reports. Only a requeued job resumes its earlier run.
exec tpgate-launch nightly "${1:-manifests}" --backend "${2:-cuda}" --launcher slurm \
    --worlds "1,$SLURM_NTASKS" --deadline 3.9h --keep 14 ${SLURM_RESTART_COUNT:+--resume} "${@:3}"
