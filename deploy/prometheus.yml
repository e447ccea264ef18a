scrape_configs:
  - job_name: tapewire
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["tapewire:8470"]
