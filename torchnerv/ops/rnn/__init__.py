"""What the GRU, the LSTM and the RNN share.

- `cells`: each one's step, which is all that they differ in
- `call`, `stack`, `packing`, `tokens`: a call's standard form, its layers, and kinds of input
- `reference`: the plain loop, which is the meaning of all else
- `stepped`, `per_sample`: its operations for half precision, and for per-sample gradients
- `dispatch`: which backend serves a call
- `lowered`, `kernels`, `stream`: a step in the form of `scan`'s compiler, and its kernels for a
  long call and for a few frames
- `builtin`, `cudnn`, `onnx`: torch's, cuDNN's and ONNX's own operators
- `operator`: one layer as a custom operator, for torch's compiler and exporter
- `stored_programs`: an operator that only stored programs call
"""
