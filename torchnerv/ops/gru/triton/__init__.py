"""The GRU's time loop in tiles, whose programs meet at barriers. Any module here loads Triton.

- `plan`: on what tiles and how many programs
- `tiled`: the kernels
- `gates`, `blocks`: the element-wise equations, and products and barriers, which they are made of
- `launch`: the arguments of a launch
"""
