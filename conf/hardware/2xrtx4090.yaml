gpu: NVIDIA GeForce RTX 4090
gpus: 2
link: pcie-host
# A typical host.
cores: 16
memory_gib: 64
