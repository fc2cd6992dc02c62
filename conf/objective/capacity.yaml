# The most requests a second, arriving at random, at which the limits hold. Set at least one of the two.
kind: capacity
ttft_ms: null
tpot_ms: null
percentile: 99
