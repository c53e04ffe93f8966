# $shape, $channels and $outputs are taken from the data.
_target_: torchnerv.models.ConvNet
shape: $shape
dot: 0.0
crop: null
pad: 0
flip: false

# Each batch norm follows the pooling, so that the next layer's input has both signs about equally.
layers:
  - &conv
    _target_: torchnerv.nn.Conv2d
    in_channels: $channels
    out_channels: 64
    kernel_size: 3
    padding: 1
    bias: false
  - &pool { _target_: torch.nn.MaxPool2d, kernel_size: 2, ceil_mode: true }
  - &norm { _target_: torch.nn.BatchNorm2d, num_features: 64 }
  - &binary { <<: *conv, in_channels: 64, out_channels: 128, binary: true, binary_input: true }
  - *pool
  - { <<: *norm, num_features: 128 }
  - { <<: *binary, in_channels: 128 }
  - *pool
  - { <<: *norm, num_features: 128 }
  - { _target_: torch.nn.ReLU }
  - { _target_: torch.nn.Flatten }
  - { _target_: torch.nn.LazyLinear, out_features: $outputs }
