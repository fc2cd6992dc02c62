gpu: NVIDIA H100 80GB HBM3
gpus: 1
# A typical host.
cores: 16
memory_gib: 192
