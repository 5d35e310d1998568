# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# The host needs the NVIDIA driver and the NVIDIA Container Toolkit.
services:
  server:
    # A name of its own, so that the CPU image is never taken for it.
    image: rl-client-server-cuda
    pull_policy: build
    build:
      args:
        TORCH_INDEX: ${TORCH_INDEX:-https://pypi.org/simple}
    environment:
      # With `auto`, a fault in the GPU set-up would only be a line in the log.
      RL_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
