_target_: torchnerv.models.GoNet
filters: 32 # darknet's has 256
depth: 5 # 3x3 layers
binary: false # all of them but the first
dot: 0.0
