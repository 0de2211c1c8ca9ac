# Every service on one machine. See docs/deployment.md.
name: drpipe

x-image: &image
  image: drpipe:0.2.0
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-working: &working
  <<: *image
  shm_size: 8gb  # Ray's object store, and the batches of torch's DataLoader
  env_file: [{path: secrets/s3.env, required: false}]
  volumes:
    - workspace:/workspace
    - ${DRPIPE_DATA:-data}:/data:ro

x-health: &health
  interval: 10s
  timeout: 20s
  retries: 12

x-dask: &dask
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "true"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /run/secrets/ca.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /run/secrets/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /run/secrets/tls.key
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /run/secrets/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /run/secrets/tls.key

x-ray: &ray
  RAY_AUTH_TOKEN_PATH: /run/secrets/ray-token
  # Otherwise the store takes 30% of the memory, and moves to disk if that exceeds shm_size.
  RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: "4000000000"

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Run infra/make-secrets.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]

  prefect:
    <<: *image
    command: [prefect, server, start, --host=0.0.0.0, --analytics-off]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?Run infra/make-secrets.sh}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?Run infra/make-secrets.sh}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/drpipe/ui
      # In memory, a restart would lose a run's lease, and its deployment's slot would stay taken.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    volumes: ["prefect:/home/drpipe/.prefect"]
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  dask-scheduler:
    <<: *image
    command: [dask, scheduler, --protocol=tls, --no-dashboard, "--dashboard-address=127.0.0.1:0"]
    environment: *dask
    secrets: [ca.crt, tls.crt, tls.key]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8786"]

  dask-worker: &dask-worker
    <<: *working
    # Dask's default limit is the memory divided by the cores, and a worker pauses at 80% of it.
    command: [dask, worker, "tls://dask-scheduler:8786", --nthreads=1, --memory-limit=0,
              --no-dashboard, "--dashboard-address=127.0.0.1:0"]
    environment: *dask
    secrets: [ca.crt, tls.crt, tls.key]
    deploy: {replicas: 2}
    depends_on:
      dask-scheduler: {condition: service_healthy}

  dask-gpu-worker:
    <<: *dask-worker
    profiles: [gpu]  # compose.gpu.yaml enables it
    command: [dask, worker, "tls://dask-scheduler:8786", --nthreads=1, --memory-limit=0,
              --no-dashboard, "--dashboard-address=127.0.0.1:0", --resources=GPU=1]
    deploy: {replicas: 1}

  ray-head:
    <<: *working
    command: [ray, start, --block, --head, --port=6379, --num-cpus=0, --include-dashboard=false]
    environment: *ray
    secrets: [ray-token]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/ray-head/6379"]

  ray-worker:
    <<: *working
    command: [ray, start, --block, "--address=ray-head:6379"]
    environment: *ray
    secrets: [ray-token]
    depends_on:
      ray-head: {condition: service_healthy}

  prefect-worker:
    <<: *working
    command: [drpipe-driver]
    environment:
      <<: *ray
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?Run infra/make-secrets.sh}
      DRPIPE_DASK_ADDRESS: tls://dask-scheduler:8786
      DRPIPE_DASK_TLS: /run/secrets
      DRPIPE_RAY_ADDRESS: ray-head:6379
    secrets: [ca.crt, tls.crt, tls.key, ray-token]
    depends_on:
      prefect: {condition: service_healthy}
      dask-scheduler: {condition: service_healthy}
      ray-head: {condition: service_healthy}

  serve:
    <<: *image
    profiles: [serve]  # it needs a trained model, so a plain `up` leaves it out
    command: [drpipe, serve, "--model=${DRPIPE_MODEL:-dr}", --host=0.0.0.0, --port=8000]
    env_file: [{path: secrets/s3.env, required: false}]
    environment:
      DRPIPE_SERVE_TOKEN: ${DRPIPE_SERVE_TOKEN:-}  # if empty, it generates one
    volumes: ["workspace:/workspace:ro"]
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

volumes:
  data:  # empty, for photographs in S3
  postgres:
  prefect:
  workspace:

secrets:
  ca.crt: {file: secrets/ca.crt}
  tls.crt: {file: secrets/tls.crt}
  tls.key: {file: secrets/tls.key}
  ray-token: {file: secrets/ray-token}
