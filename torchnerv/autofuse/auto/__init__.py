"""Decides when a loop is tried and fused. None of it can change what the loop computes.

- `worth`: from how many steps a kernel pays
- `retries`: how many steps Python runs after a try that has gained nothing
- `rationing`: how many kernels a loop may have compiled
- `rests`: where the callees of a plain loop need not be converted
- `hindrances`: the debuggers and modes under which no loop is tried
"""
