# One image for the driver and every worker, because their versions must match.
# Build it from the repository's root: docker build -f infra/Dockerfile -t drpipe:0.2.0 .
FROM python:3.11-slim-bookworm

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3]'
COPY --chmod=755 infra/driver.sh /usr/local/bin/drpipe-driver

# Without this file in its home, a Ray head asks cloud metadata addresses where it is.
RUN useradd --uid 10001 --user-group --create-home drpipe \
    && echo '{}' > /home/drpipe/ray_bootstrap_config.yaml \
    && install -d -o drpipe -g drpipe -m 700 /workspace /home/drpipe/.prefect

# GKE mounts the NVIDIA driver's libraries at LD_LIBRARY_PATH, and does not run ldconfig.
ENV HOME=/home/drpipe \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    DRPIPE_WORKSPACE=/workspace \
    HF_HOME=/workspace/huggingface \
    AWS_EC2_METADATA_DISABLED=true \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0 \
    OPENCV_FOR_THREADS_NUM=1

USER 10001:10001
WORKDIR /home/drpipe
CMD ["drpipe", "doctor"]
