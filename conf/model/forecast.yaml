# A GRU over patches of each column's past, less its recent mean, beside linear maps.
_target_: torchnerv.models.Forecaster
columns: null # this and the next five come from the data
targets: null
lookback: null
horizon: null
step: null
unit: null
precision: null # of an export; float32, or float64 where the values need it
hidden_size: 64
dropout: 0.1
