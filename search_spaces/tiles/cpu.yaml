# The tile values that the tile pass tries on the cpu back end. docs/kernels.md says what each one means.
# Values that this processor does not accept are skipped, and a parameter left out keeps its default.
linear:
  rows: [1, 2, 3, 4, 5, 6, 8, 10, 12]
  panels: [1, 2, 4]
  depth: [64, 128, 256, 512, 1024, 2048]
  prefetch: [0, 256, 512, 1024, 2048, 4096]
expert_linear:
  rows: [1, 2, 3, 4, 5, 6, 8, 10, 12]
  panels: [1, 2, 4]
  depth: [256, 512, 1024, 2048]
  prefetch: [0, 256, 512, 1024, 2048, 4096]
attention:
  queries: [12, 24, 48, 96]
  values: [32, 64, 128]
  prefetch: [0, 16, 32, 64]
