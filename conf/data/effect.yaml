_target_: torchnerv.data.EffectDataModule
path: null # what went in, or a CSV manifest with the columns path and target
target: null # what came out
knobs: null # the manifest's columns that are knobs; null is all with numbers
delay: null # the samples by which the target lags, or a list for the pairs; null finds it
warm_up: null # the samples after each reset that are not scored; null is 50 ms
val_fraction: 0.1
batch_size: 16
chunk_size: 512
encoding: utf-8
buffer_device: auto # or cpu, to keep the buffer off the GPU
