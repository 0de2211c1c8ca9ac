#!/usr/bin/env bash
# A Prefect worker beside a Ray node that offers nothing: Ray takes work only from its own nodes.
# If either ends, so does this, and its supervisor restarts both.
set -euo pipefail
trap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT

ray start --block --address="$DRPIPE_RAY_ADDRESS" --num-cpus=0 --num-gpus=0 &
prefect worker start --pool drpipe --type process --install-policy never &
wait -n
