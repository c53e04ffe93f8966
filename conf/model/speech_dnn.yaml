_target_: torchnerv.models.SpeechDNN
input_size: null # null takes it from the data, as for the next two
output_size: null
frames: null
hidden_sizes: [512, 512]
activation: relu # gelu, sigmoid, tanh or hardtanh
dropout: 0.0
batch_norm: false
binary: false # the weights of the hidden layers
binary_input: false # the inputs of the hidden layers after the first
