# $shape, $channels and $outputs are taken from the data.
_target_: torchnerv.models.ConvNet
shape: $shape
binary: false # every convolution but the first
dot: 0.0
crop: 227
pad: 0
flip: true
# Torch's initialisation. SINGA's deviations and biases, which did not learn on a small folder, are
# [[0.01, 0], [0.01, 1], [0.01, 0], [0.01, 1], [0.01, 1], [0.005, 1], [0.005, 1], [0.01, 0]].
init: null

layers:
  - _target_: torchnerv.nn.Conv2d
    in_channels: $channels
    out_channels: 96
    kernel_size: 11
    stride: 4
    activation: &relu { _target_: torch.nn.ReLU, inplace: true }
  - &pool { _target_: torch.nn.MaxPool2d, kernel_size: 3, stride: 2 }
  - &norm { _target_: torch.nn.LocalResponseNorm, size: 5, alpha: 0.0001, beta: 0.75 }
  - &conv
    _target_: torchnerv.nn.Conv2d
    in_channels: 96
    out_channels: 256
    kernel_size: 5
    padding: 2
    activation: *relu
  - *pool
  - *norm
  - { <<: *conv, in_channels: 256, out_channels: 384, kernel_size: 3, padding: 1 }
  - { <<: *conv, in_channels: 384, out_channels: 384, kernel_size: 3, padding: 1 }
  - { <<: *conv, in_channels: 384, out_channels: 256, kernel_size: 3, padding: 1 }
  - *pool
  - { _target_: torch.nn.Flatten }
  - &linear { _target_: torch.nn.LazyLinear, out_features: 4096 }
  - *relu
  - &dropout { _target_: torch.nn.Dropout, p: 0.5 }
  - *linear
  - *relu
  - *dropout
  - { _target_: torch.nn.LazyLinear, out_features: $outputs }
