name: tapewire
services:
  tapewire:
    build:
      context: ..
      target: cpu
    environment:
      TAPEWIRE_TOKEN: ${TAPEWIRE_TOKEN:?set TAPEWIRE_TOKEN to a secret of your own}
    ports:
      - ${TAPEWIRE_PUBLISH:-127.0.0.1:8470}:8470
    volumes:
      - data:/data
    init: true
    restart: unless-stopped
volumes:
  data:
