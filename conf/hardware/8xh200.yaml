gpu: NVIDIA H200
gpus: 8
link: nvswitch
# A typical host.
cores: 96
memory_gib: 2048
