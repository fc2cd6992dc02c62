# Model-written requests for advice, explanations and writing.
built_in: [chat]
