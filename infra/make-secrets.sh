#!/usr/bin/env bash
# Makes a deployment's passwords, tokens and certificates: make-secrets.sh [DIRECTORY]
set -euo pipefail
directory=${1:-$(dirname "$0")/secrets}
mkdir -m 700 "$directory"  # fails if it exists, so that secrets in use are never replaced
cd "$directory"

echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > env
echo "PREFECT_API_AUTH_STRING=drpipe:$(openssl rand -hex 24)" >> env
echo "DRPIPE_SERVE_TOKEN=$(openssl rand -hex 32)" >> env
echo "S3_SECRET_KEY=$(openssl rand -hex 24)" >> env
printf %s "$(openssl rand -hex 32)" > ray-token

certificate() {
    openssl req -x509 -days 825 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 "$@"
}
certificate -subj /CN=drpipe-ca -keyout ca.key -out ca.crt -addext keyUsage=critical,keyCertSign
certificate -subj /CN=drpipe-dask -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=critical,CA:FALSE
rm ca.key  # no other certificate can ever join this cluster
certificate -subj /CN=s3 -keyout s3.key -out s3.crt -addext subjectAltName=DNS:s3,IP:127.0.0.1

# The directory keeps other users out. Containers get single files, and read them as another user.
chmod 644 ./*
