gpu: NVIDIA A100-SXM4-80GB
gpus: 8
link: nvswitch
# A typical host.
cores: 48
memory_gib: 1024
