"""Rewrites a function's syntax tree, in two ways.

- `source`: finds that tree, and `scopes`: what it does with names
- `loops`: the code that really runs, whose loops take their items from a driver
- `comprehensions`: turns those into loops first
- `steps`: makes a function of a loop's body, for trials
- `headers`, `lists`, `logs`, `subscripts`: keep tensors and lists whole around those loops
- `exact_types`: hides generated classes from code that a compiler reads
- `traced`: the code that runs only in a trial
- `build`: compiles either, to run with the original's globals and closure
"""
