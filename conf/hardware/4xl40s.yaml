gpu: NVIDIA L40S
gpus: 4
link: pcie-host
# A typical host.
cores: 24
memory_gib: 384
