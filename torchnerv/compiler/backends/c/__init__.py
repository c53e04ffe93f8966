"""Writes a forward loop as C99 that needs nothing else, with its weights as constants.

Unlike a kernel, that code is for one row and one set of weights, and for a processor that is not
known until it is compiled. `program.emit` runs these stages:

- `constants`: computes all that is the same at every frame
- `rings`: finds the carries that only slide, and `selections` keeps work off their length
- `works`: divides the schedule into nests and products
- `memory`, `tables`: give each array and each constant its place
- `nests`, `products`, `binary`, `sorting`: write each of those
- `formulas`, `expressions`, `text`: write the values within them
- `library`: adds the routines of `library.inc` that this code calls
- `files`: puts the header and the source together

Until the last stage, `@` stands for the prefix of the export's names.
"""
