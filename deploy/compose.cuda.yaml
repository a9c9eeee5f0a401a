# Adds the GPUs to compose.yaml. The host needs NVIDIA's container toolkit.
services:
  selfright:
    environment:
      SELFRIGHT_DEVICE: cuda # so that a missing GPU is an error, not a slow server
    shm_size: 8gb # tensor-parallel ranks talk through shared memory
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
