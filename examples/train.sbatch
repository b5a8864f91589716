#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning comes to this shell alone. scancel passes it to the step, and spares srun.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# A job that is cancelled or preempted ends with this shell, which must outlast the save.
trap : TERM

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --max-restarts 3 \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m shoal train gpt --preset base --layout dp=4,ep=8 --data stores/corpus --out runs/base &
step=$!

# A trapped signal ends a wait early.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
if [[ $warned && $status != 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
