gpu: NVIDIA H100 80GB HBM3
gpus: 8
gpu_memory_gib: 79.6
link: nvswitch
# A typical host.
cores: 96
memory_gib: 2048
