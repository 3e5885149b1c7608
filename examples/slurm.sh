#!/bin/bash
# Trains until the run ends, across time limits, pre-emptions and lost ranks:
#
#     sbatch examples/slurm.sh s3://bucket/my-run train.py --output_dir /scratch/my-run
#
#SBATCH --nodes=2 --ntasks-per-node=1
#SBATCH --gpus-per-node=8 --cpus-per-task=64 --mem=0
#SBATCH --time=24:00:00 --signal=USR1@600
#SBATCH --requeue --open-mode=append

mirror=$1
shift
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun starts the ranks again if one is lost. If a whole node fails, srun ends the others.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    hfsavefix run --auto-resume --mirror "$mirror" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 2 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" --rdzv-endpoint "$first:29500" "$@"
status=$?

# Slurm requeues a pre-empted job, but not one that reaches its time limit. Only that stop gives 138: after a crash,
# srun ends the other nodes with SIGTERM, and may then exit with 143.
if [ "$status" -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
