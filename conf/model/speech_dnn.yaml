_target_: torchnerv.models.SpeechDNN
input_size: null # null takes it from the data, as for the next two
output_size: null
frames: null
hidden_sizes: [512, 512]
activation: relu # gelu, sigmoid or tanh
dropout: 0.0
batch_norm: false
