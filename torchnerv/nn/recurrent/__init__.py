"""What the modules `GRU`, `LSTM`, `RNN` and `GRUCell` are made of.

- `parameters`, `layer`: their options and parameters, and the base of the three layers
- `arguments`: the checks on a call, and its way to `ops.rnn` and back
- `streaming`: the short way for a call that is like the one before
- `scripted`: what TorchScript compiles
- `replace`, `quantized`: from torch's layers to these and back, and dynamic quantisation

Helpers are functions rather than methods, so that no attribute of a subclass can hide one.
"""
