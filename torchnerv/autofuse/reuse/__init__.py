"""Lets a later run of a loop go straight to its kernel, since a trial takes a millisecond or more.

A trial's outcome depends only on the objects that its step has come to, and on torch's modes. So
its proof holds for any run whose objects are like those.

- `walk`: lists those objects, with the way from the loop's variables to each
- `guards`: takes the same ways in another run, and compares what it finds
- `coverage`: checks that those guards leave nothing out
- `kept`: a proof with its guards
"""
