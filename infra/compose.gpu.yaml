# Gives the first NVIDIA device to Dask (embeddings) and to Ray (networks). They take turns in a run.
x-device: &device
  resources:
    reservations:
      devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

services:
  dask-gpu-worker:
    profiles: !reset []
    deploy: *device

  ray-worker:
    deploy: *device
