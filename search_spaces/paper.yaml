# The choices of the SSD paper: rejection sampling with Saguaro's C, and a fixed fan-out.
defaults: [default]
fan_out: [geometric, uniform]
sharpness: [1.0]
acceptance: [rejection]
saguaro_c: [1.0, 0.8, 0.5, 0.2]
saguaro_top: [3, 6]
int8_draft: [false]
