_target_: torchnerv.models.CharRNN
vocab_size: null # null takes it from the data
cell: gru # or lstm or rnn
hidden_size: 512
num_layers: 1
embedding_size: null # null is one-hot input
dropout: 0.0
init_range: null
bias: true
bias_gates: rzn
reset_after: true
backend: auto
