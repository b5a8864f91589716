#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --max-restarts 3 --shutdown-timeout 240 \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m shoal train gpt --preset base --layout dp=4,ep=8 --precision bf16 \
    --data stores/corpus --out runs/base
status=$?

# torchrun hides its workers' exit code, so the clock tells a stop from a failure.
if ((status != 0 && SLURM_JOB_END_TIME - $(date +%s) < 400)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
