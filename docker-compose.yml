# docker compose up. See docs/deployment.md, and .env.example for what can be set.
name: rl-client

services:
  server:
    build:
      context: .
      dockerfile: docker/Dockerfile
    # Any other RL_* setting goes in here too.
    env_file:
      - path: .env
        required: false
    environment:
      RL_ADDRESS: ${RL_ADDRESS:-}
      RL_ALGO: ${RL_ALGO:-}
      RL_MAX_UPLOAD: ${RL_MAX_UPLOAD:-}
      RL_MAX_UPLOAD_PER_CLIENT: ${RL_MAX_UPLOAD_PER_CLIENT:-}
      RL_TOKEN: ${RL_TOKEN:-}
      RL_PORT: ${RL_PORT:-8765}
      RL_HOST: 0.0.0.0
      RL_DATA_DIR: /data
      RL_CONFIG: /config/settings.toml
    ports:
      - "${RL_PORT:-8765}:${RL_PORT:-8765}"
    volumes:
      - data:/data
      # In the short form, a path that does not start with ./ or / would be taken for a volume's name.
      - type: bind
        source: ${CONFIG_DIR:-./docker/config}
        target: /config
        read_only: true
        bind:
          create_host_path: false
    # So that the join link has this machine's name, and not the container's.
    uts: host
    init: true
    restart: unless-stopped
    # A stop writes a checkpoint of every policy.
    stop_grace_period: 2m
    # Several learners pass their batches through shared memory.
    shm_size: 2gb
    ulimits:
      nofile: 16384
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: &bounded
      driver: local

  player:
    profiles: [demo]
    build:
      context: .
      dockerfile: docker/Dockerfile
    command:
      - sh
      - -c
      - exec rl-client play CartPole-v1 --policy cartpole --server "$$(rl-server link --address server)"
    volumes:
      - data:/data:ro
    depends_on:
      server:
        condition: service_healthy
    healthcheck:
      disable: true
    deploy:
      replicas: 2
    init: true
    logging: *bounded

volumes:
  data:
