gpu: NVIDIA H100 80GB HBM3
gpus: 8
link: nvswitch
# A typical host.
cores: 96
memory_gib: 2048
