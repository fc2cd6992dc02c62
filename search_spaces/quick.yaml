# For budgets of a minute or two: one draft precision, so half as many engines to load.
defaults: [default]
draft_length: [1, 2, 3, 4, 5]
fan_out: [adaptive]
fan_out_budget: [4, 8, 12]
sharpness: [1.0]
fallback: [draft]
int8_draft: [true]
tiles: [tuned]
