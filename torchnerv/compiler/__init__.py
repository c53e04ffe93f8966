"""The compiler of time loops. It knows no layer and no recipe, and data passes each stage once.

- `ir`: the typed form of a loop, with its printer, its verifier and its interpreter
- `frontend`: turns one recorded step into that form
- `passes`: turn it into other forms, and at last into a schedule
- `backends`: make code of a schedule, for a CPU or a GPU, or as C for any device
- `runtime`: keeps that code, launches it, joins it to autograd and checks what it has assumed

`frontend` and `passes` import `ir`, `backends` also `passes`, and `runtime` all of them.
"""
