# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
x-gpu: &gpu
  resources:
    reservations:
      devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  ctrserve:
    build: {target: serve-cuda}
    deploy: *gpu
  worker:
    build:
      args: {PIP_OPTIONS: ""} # PyPI's own PyTorch is the CUDA build.
    environment: {CTRSERVE_DEVICE: cuda}
    deploy: *gpu
