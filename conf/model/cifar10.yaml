# $shape, $channels and $outputs are taken from the data.
_target_: torchnerv.models.ConvNet
shape: $shape
binary: false # every convolution but the first
dot: 0.0
crop: null
pad: 0
flip: false
init: [[0.0001, 0], [0.01, 0], [0.01, 0], [0.01, 0]] # each layer's deviation and bias

layers:
  - &conv
    _target_: torchnerv.nn.Conv2d
    in_channels: $channels
    out_channels: 32
    kernel_size: 5
    padding: 2
    activation: { _target_: torch.nn.ReLU, inplace: true }
  - { _target_: torch.nn.MaxPool2d, kernel_size: 3, stride: 2 }
  - &norm { _target_: torch.nn.LocalResponseNorm, size: 3, alpha: 0.00005, beta: 0.75 }
  - { <<: *conv, in_channels: 32 }
  - &pool { _target_: torch.nn.AvgPool2d, kernel_size: 3, stride: 2 }
  - *norm
  - { <<: *conv, in_channels: 32, out_channels: 64 }
  - *pool
  - { _target_: torch.nn.Flatten }
  - { _target_: torch.nn.LazyLinear, out_features: $outputs }
