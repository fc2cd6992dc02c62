# The most output per second, with the time spent on prompts counted.
kind: throughput
