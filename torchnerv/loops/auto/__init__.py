"""How `backend="auto"` chooses between kernels and the plain loop.

- `estimates`, `image_costs`: how long a step's work takes in either
- `costs`: from which length the kernels repay their record
- `history`: what has not paid in earlier calls
"""
