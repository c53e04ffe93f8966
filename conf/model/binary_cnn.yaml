# $shape, $channels and $outputs are taken from the data.
_target_: torchnerv.models.ConvNet
shape: $shape
binary: true # every convolution but the first
dot: 0.0
crop: null
pad: 0
flip: false

layers:
  - &conv
    _target_: torchnerv.nn.Conv2d
    in_channels: $channels
    out_channels: 32
    kernel_size: 3
    padding: 1
    batch_norm: true
  - &pool { _target_: torch.nn.MaxPool2d, kernel_size: 2, ceil_mode: true }
  - &relu { _target_: torch.nn.ReLU, inplace: true } # as before the pooling, on a quarter as much
  - { <<: *conv, in_channels: 32, out_channels: 64, activation: *relu }
  - *pool
  - { <<: *conv, in_channels: 64, out_channels: 128, activation: *relu }
  - *pool
  - { _target_: torch.nn.Flatten }
  - { _target_: torch.nn.LazyLinear, out_features: $outputs }
