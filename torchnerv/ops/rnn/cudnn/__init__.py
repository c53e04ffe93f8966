"""The layers through cuDNN.

- `support`: which calls it can serve
- `flat`: the weights in the one buffer that it reads
- `run`: calls, with token ids, lengths and resets put in its terms
- `pieces`: rows cut at their resets, and packed
- `gradients`: what its own backward pass lacks
"""
