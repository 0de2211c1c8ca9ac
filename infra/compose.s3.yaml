# Adds an S3 server, SeaweedFS, and keeps the workspace in its bucket `drpipe`.
x-keys: &keys
  AWS_ACCESS_KEY_ID: drpipe
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?Run infra/make-secrets.sh}

x-client: &client
  environment:
    <<: *keys
    AWS_DEFAULT_REGION: us-east-1
    AWS_ENDPOINT_URL: https://s3:8333
    AWS_CA_BUNDLE: /run/secrets/s3.crt
    DRPIPE_WORKSPACE: s3://drpipe/workspace
  secrets: [s3.crt]

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 API checks keys, so the master, the volume server and the filer use loopback.
    entrypoint: [weed]
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.peers=none,
              -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0,
              -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0,
              -s3.cert.file=/run/secrets/s3.crt, -s3.key.file=/run/secrets/s3.key]
    environment: *keys
    secrets: [s3.crt, s3.key]
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]

  create-bucket:
    <<: *client
    image: drpipe:0.2.0
    pull_policy: never
    restart: on-failure  # until the server is up
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('drpipe', exist_ok=True)"]
    depends_on: [s3]

  prefect-worker:
    <<: *client
    depends_on:
      create-bucket: {condition: service_completed_successfully}

  dask-worker: *client
  dask-gpu-worker: *client
  ray-head: *client
  ray-worker: *client
  serve: *client

volumes:
  s3:

secrets:
  s3.crt: {file: secrets/s3.crt}
  s3.key: {file: secrets/s3.key}
