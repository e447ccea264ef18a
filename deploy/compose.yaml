# docker compose -f deploy/compose.yaml up --build    with the settings of deploy/.env
name: tapewire
services:
  tapewire:
    build:
      context: ..
      target: cpu
    environment:
      TAPEWIRE_TOKEN: ${TAPEWIRE_TOKEN:?set TAPEWIRE_TOKEN to a secret of your own}
      TAPEWIRE_DEVICES: ${TAPEWIRE_DEVICES:-}
      TAPEWIRE_LEASE: ${TAPEWIRE_LEASE:-}
      TAPEWIRE_LOG_LEVEL: ${TAPEWIRE_LOG_LEVEL:-}
    ports:
      - ${TAPEWIRE_PUBLISH:-127.0.0.1:8470}:8470
    volumes:
      - data:/data
    init: true
    restart: unless-stopped
    stop_grace_period: 2m  # to write named variables and feed items
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

  prometheus:
    profiles: [metrics]
    image: prom/prometheus:v3.5.0
    ports:
      - ${PROMETHEUS_PUBLISH:-127.0.0.1:9090}:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets: [token]
    restart: unless-stopped

secrets:
  token:
    environment: TAPEWIRE_TOKEN
volumes:
  data:
  metrics:
