# PostgreSQL, the coordinator and one GPU worker. docs/install.md has the steps; docs/sandbox.md explains security_opt.
name: shardbot

x-shared: &shared
  SHARDBOT_DATABASE_URL: postgresql://shardbot:${DATABASE_PASSWORD:?put one in deploy/.env}@database/shardbot
  SHARDBOT_BUILD_SOURCE: nightly
  # The CUDA version moves with PyTorch's main branch. `doctor` says when this index has stopped getting nightlies.
  SHARDBOT_BUILD_INDEX_URL: https://download.pytorch.org/whl/nightly/cu132
  SHARDBOT_DEVICE: cuda

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: shardbot
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?put one in deploy/.env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shardbot]
      interval: 5s

  # It alone has the App's key, and it runs no PR code.
  coordinator:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --no-worker]
    restart: unless-stopped
    environment:
      <<: *shared
      SHARDBOT_CONFIG: /etc/shardbot/shardbot.toml
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./config:/etc/shardbot:ro
      - coordinator:/var/lib/shardbot
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      database:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/healthz')"]

  # One for each GPU: copy it, with another entry in device_ids.
  worker:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cu130
    command: [worker]
    restart: unless-stopped
    environment: *shared
    volumes:
      - worker:/var/lib/shardbot
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true", seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    mem_limit: 32g
    pids_limit: 8192
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0"]
              capabilities: [gpu]
    depends_on:
      database:
        condition: service_healthy

volumes:
  database:
  coordinator:
  worker:
