"""Cuts a recorded step into its cycles and the work between them.

- `dataflow`: rewrites a trace so that no tensor changes once it is made, and adds any masks
- `arrange`: finds the cycles, and puts them and the other work into as few parts as it can
- `parts`: makes each part a step of its own, and lowers those that become kernels
"""
