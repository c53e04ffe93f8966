"""Readers' blocks as batches.

`source` lines the readers up and cuts their rows into pieces, without reading what it need not.
`shuffle` and `sequence` decide which pieces make a fill. `read_ahead` has a thread copy the next
fill into a `store` while `base` hands out the batches of this one. `changes` says whether rows may
stay there for another epoch, and `memory` whether there is room. `position` counts epochs and
batches. `modules` is for Lightning.
"""
