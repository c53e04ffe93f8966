"""The GRU through cuDNN.

- `support`: which calls it can serve
- `flat`: the weights in the one buffer that it reads
- `run`: calls, with token ids and lengths put in its terms
- `gradients`: what its own backward pass lacks
"""
