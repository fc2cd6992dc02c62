# The highest throughput that keeps to limits. Set at least one of the two.
kind: goodput
ttft_ms: null
tpot_ms: null
percentile: 99
