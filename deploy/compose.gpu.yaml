# Gives the trainer the machine's NVIDIA GPUs:
#   docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  train:
    # NCCL passes gradients between GPUs through shared memory, of which Docker gives 64 MB.
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
