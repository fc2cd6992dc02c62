# Model-written prompts of all three kinds, in equal shares.
built_in: [chat, code, math]
