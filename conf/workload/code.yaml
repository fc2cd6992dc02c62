# Model-written programming tasks.
built_in: [code]
