"""Transformations of the lowered form. None of them knows a device.

- `hoist`: which work can be done for many steps at once, before the loop or after it
- `narrow`: whether vectors go within a row or across the rows
- `subnormals`: whether those may be flushed to zero
- `differentiate`: the backward pass
- `tape`: what the forward pass keeps for it
- `products`: other forms for the products within the loop
- `sums`: how wide the numbers are in which sums are built up
- `stores`: which values are written to memory, and the formula for one element of each
- `nests`: which of those share their loops
- `contractions`: which sums of products get a tile of registers, and of what shape
- `schedule`: the order of all work, and the place of each value
- `columns`: whether workers can each keep to some features
- `parts`: whether they can do so without ever waiting for each other
"""
