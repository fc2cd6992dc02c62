# Everything that keeps a seeded request's text the same in every mode.
mode: [ar, sd, ssd]
proposer: [model, lookup, both]
tree_nodes: [0, 7, 15, 31, 63]
min_confidence: [0.0, 0.1, 0.4]
draft_length: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
fan_out: [adaptive, geometric, uniform]
fan_out_budget: [2, 4, 6, 8, 12, 16, 24, 32, 48]
sharpness: [1.0, 0.7, 1.5]
geometric_a: null # fitted from the workload, like geometric_r
geometric_r: null
fallback: [draft, ngram]
acceptance: [coupled]
int8_draft: [true, false]
draft_placement: [shared, cpu, gpu]
ranks: null # each tensor-parallel degree that fits
prefill_chunk: [8, 16, 32, 64, 128, 256, 512]
max_batch: null # the max_batch setting, and each power of two below it
tiles: [tuned, runner_up, default]
