# The three kinds of `mixed`, with more prompts of each, for a narrower interval.
built_in: [chat, code, math]
set_size: 56
