gpu: NVIDIA L40S
gpus: 4
gpu_memory_gib: 45
link: pcie-host
# A typical host.
cores: 24
memory_gib: 384
