"""From feature and label files to a frame classifier's batches.

`corpus` opens and splits them, `targets` numbers the labels, `survey` makes the one pass for
statistics, `frames` is the reader that the buffers get, and `module` joins these for Lightning.
"""
