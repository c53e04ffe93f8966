"""The GRU's time loop in Triton. Importing any module here loads Triton.

- `plan`: which kernel runs, on what tiles and how many programs
- `small`: the kernels for a hidden size whose weights fit one program
- `tiled`: the kernels for every other size
- `gates`, `blocks`: the element-wise equations, and products and barriers, which both are made of
- `launch`: the arguments of a launch
"""
