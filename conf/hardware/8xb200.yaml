gpu: NVIDIA B200
gpus: 8
link: nvswitch
# A typical host.
cores: 112
memory_gib: 2048
