"""The rows of H values that backends keep for each frame."""

R, Z, N = range(3)
"""The gates, in the order of torch's weights."""

HN, H = 3, 4
"""Saved for backward beside r, z and n: `W_hn h + b_hn` (`r * h` if the reset comes before), and
the state that entered the step."""

SAVED = 5

GRADIENTS = 4
"""Of the sums under r, z and n, and in HN of n's recurrent term."""
