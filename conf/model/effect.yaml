_target_: torchnerv.models.Effect
sample_rate: null # these three come from the data
knobs: null
ranges: null
cell: gru # or lstm
hidden_size: 32
num_layers: 1
backend: auto
