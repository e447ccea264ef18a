# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  tapewire:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
