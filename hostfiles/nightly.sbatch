#!/bin/bash
# A nightly run on one Slurm node: sbatch hostfiles/nightly.sbatch [MANIFESTS [BACKEND]]
#SBATCH --job-name=tpgate
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# The GPUs are asked for by the node. --gpus-per-task would hide each rank's GPU from the others, which
# can break NCCL's peer-to-peer transport.
# The deadline leaves time to write the reports. Only a requeued job resumes its earlier run.
exec tpgate-launch nightly "${1:-manifests}" --backend "${2:-cuda}" --launcher slurm \
    --worlds "1,$SLURM_NTASKS" --deadline 3.9h --keep 14 ${SLURM_RESTART_COUNT:+--resume}
