# A cluster on one machine, at http://127.0.0.1:8000:
#   export BATON_CLUSTER_SECRET=$(openssl rand -hex 32) BATON_ADMIN_KEY=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build --scale decode=2
name: baton

x-baton: &baton
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  init: true
  restart: unless-stopped
  stop_grace_period: 75s

x-member: &member
  BATON_ETCD: http://etcd:2379
  BATON_CLUSTER_SECRET: ${BATON_CLUSTER_SECRET:?set it, for example from openssl rand -hex 32}
  BATON_DRAIN_TIMEOUT: "60"

x-worker: &worker
  <<: *baton
  # A container's host name is its own address, however many there are of a service.
  entrypoint: [sh, -c, 'exec baton worker "$$@" --advertise-host "$$(hostname)" --bind-host 0.0.0.0', baton]
  environment:
    <<: *member
    BATON_STATE_DIR: /cache/state  # shared, so that workers lend each other their cores
    HF_TOKEN:
  volumes: [cache:/cache]
  networks: [inside, outside]
  depends_on: [etcd]

services:
  router:
    <<: *baton
    command: [router, --host, 0.0.0.0]
    environment:
      <<: *member
      BATON_ADMIN_KEY: ${BATON_ADMIN_KEY:?set it, for example from openssl rand -hex 16}
      BATON_API_KEY:
      BATON_STORE: valkey://valkey:6379
    ports: ["127.0.0.1:8000:8000"]
    networks: [inside, outside]
    depends_on: [etcd, valkey, prefill, decode]  # so that it stops first, while its streams have their workers
  prefill:
    <<: *worker
    command: [prefill, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  decode:
    <<: *worker
    command: [decode, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  etcd:
    image: registry.k8s.io/etcd:3.5.21-0
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    restart: unless-stopped
    volumes: [etcd:/data]
    networks: [inside]
  valkey:
    image: valkey/valkey:8.1
    command: [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory, "${VALKEY_MAX_MEMORY:-2gb}"]
    restart: unless-stopped
    volumes: [responses:/data]
    networks: [inside]

networks:
  inside: {internal: true}
  outside:

volumes:
  cache:
  etcd:
  responses:
