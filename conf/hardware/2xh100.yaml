gpu: NVIDIA H100 80GB HBM3
gpus: 2
link: nvlink
# A typical host.
cores: 32
memory_gib: 384
