# docker compose -f deploy/compose.yaml -f deploy/compose.ray.yaml up --build
# The head and the workers are on a network with no way out, and publish no port.
x-node: &node
  build:
    context: ..
    target: ray
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to a secret of your own}
  networks: [cluster]
  shm_size: 2gb
  init: true
  restart: unless-stopped

services:
  head:
    <<: *node
    entrypoint: [ray, start, --block]
    command: [--head, --port=6379, --num-cpus=0, --num-gpus=0, --include-dashboard=false]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]

  worker:
    <<: *node
    entrypoint: [ray, start, --block]
    command: [--address=head:6379]
    healthcheck:
      disable: true
    depends_on:
      head: {condition: service_healthy}
    deploy:
      replicas: ${RAY_WORKERS:-2}

  tapewire:
    <<: *node
    # A Ray client must be on a node of its cluster. This one offers no device.
    entrypoint: [sh, -ec]
    command:
      - >-
        ray start --address=head:6379 --num-cpus=0 --num-gpus=0
        --node-ip-address="$$(python -c "import socket as s; print(s.create_connection(('head', 6379)).getsockname()[0])")";
        exec tapewire serve --ray head:6379
    networks: [default, cluster]
    depends_on: [worker]

networks:
  cluster:
    internal: true
