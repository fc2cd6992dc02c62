gpu: NVIDIA L4
gpus: 8
link: pcie-socket
# A typical host.
cores: 96
memory_gib: 768
