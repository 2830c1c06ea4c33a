# A whole cluster on one machine. Its three secrets come from .env: see docs/install.md.
name: agentenv

x-settings: &settings
  AENV_API_KEY: ${AENV_API_KEY:?put it in .env}
  AENV_DATABASE_URL: postgresql://aenv:${POSTGRES_PASSWORD:?put it in .env}@postgres/aenv
  AENV_SNAPSHOT_REPOSITORY_BACKEND: oss
  AENV_BACKEND_OSS_ENDPOINT: http://s3:9000
  AENV_BACKEND_OSS_BUCKET: aenv
  AENV_BACKEND_OSS_ACCESS_KEY_ID: aenv
  AENV_BACKEND_OSS_ACCESS_KEY_SECRET: ${S3_PASSWORD:?put it in .env}

x-server: &server
  build:
    context: ../..
    dockerfile: deploy/Containerfile
  init: true
  restart: unless-stopped
  depends_on:
    postgres: {condition: service_healthy}
    s3: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
    interval: 5s
    # A node's first start fetches a kernel and builds the base image.
    start_period: 20m

x-node: &node
  <<: *server
  privileged: true
  environment:
    <<: *settings
    AENV_DEPS_PATH: /var/cache/aenv
    # On a machine without KVM, put AENV_QEMU_ACCELERATOR=tcg in .env.
    AENV_QEMU_ACCELERATOR: ${AENV_QEMU_ACCELERATOR:-auto}
  # To pause and publish every sandbox.
  stop_grace_period: 15m

services:
  gateway:
    <<: *server
    command: [gateway]
    user: "65534:65534"
    environment:
      <<: *settings
      AENV_PUBLIC_URL: ${AENV_PUBLIC_URL:-http://127.0.0.1:8080}
    ports: ["${GATEWAY_ADDR:-127.0.0.1:8080}:8000"]

  node-a:
    <<: *node
    hostname: node-a
    volumes: [node-a:/var/lib/aenv, deps:/var/cache/aenv]

  node-b:
    <<: *node
    hostname: node-b
    volumes: [node-b:/var/lib/aenv, deps:/var/cache/aenv]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: aenv
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=aenv]
      interval: 2s
      start_period: 1m
    volumes: [postgres:/var/lib/postgresql/data]

  s3:
    # MinIO no longer publishes images. This is the build that the tests use.
    build:
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        USER root
        RUN micromamba install --yes --name base --channel conda-forge minio-server
    # A directory there is a bucket.
    command: [sh, -c, "mkdir -p /data/aenv && exec minio server --quiet /data"]
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9000"]
      interval: 2s
      start_period: 1m
    volumes: [s3:/data]

volumes:
  deps:
  node-a:
  node-b:
  postgres:
  s3:
