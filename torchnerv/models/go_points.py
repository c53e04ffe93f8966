"""A Go position as one byte for each point, seen by the player to move.

- Bits 0 to 3 are `ILLEGAL` for suicide or ko, or else a kind plus 1 to 4 liberties, where 4 stands
  for more too. An `EMPTY` point has the liberties that a stone there would have.
- Bits 4 to 6 are how many moves ago it was played on, up to `REMEMBERED`, or else 0.
- Bit 7 is set where a stone would capture.
"""

SIZE = 19
POINTS = SIZE * SIZE  # numbered `row * SIZE + column`, from the lower left

ILLEGAL, EMPTY, OWN, OTHER = 0, 0, 4, 8
MOST_LIBERTIES = 4
KIND_BITS = 0b1111
AGE = 16
REMEMBERED = 4
CAPTURES = 128
