# The tile values that the tile pass tries on the triton back end. docs/gpu.md says what each one means.
# Values that a shape does not accept are skipped, and a parameter left out keeps its default. A tile that
# overflows this GPU's shared memory, or spills registers, is dropped before it is timed.
linear:
  block_m: [16, 32, 64, 128]
  block_n: [64, 128]
  block_k: [16, 32, 64, 128, 256]
  splits: [1, 2, 4, 8, 16]
  warps: [4, 8]
  stages: [3, 4, 5, 6, 8]
  cublas: [0, 1]
  serial: [0, 1]
  prefetch: [0, 512, 1024]
expert_linear:
  block_m: [16, 32, 64, 128]
  block_n: [64, 128]
  block_k: [16, 32, 64, 128, 256]
  splits: [1, 2, 4, 8, 16]
  warps: [4, 8]
  stages: [3, 4, 5, 6, 8]
  serial: [0, 1]
attention:
  block_m: [16, 32, 64]
  block_n: [16, 32, 64, 128]
  splits: [8, 16, 32]  # fewer can win at the short context that is timed, and would starve a long one
  warps: [4, 8]
  stages: [1, 2, 3, 5]
  merge: [0, 1, 2]
