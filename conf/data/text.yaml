_target_: torchnerv.data.TextDataModule
path: null # a file or a folder; null is Python's standard library
pattern: "*" # the files of a folder
encoding: utf-8
batch_size: 50
chunk_size: 50
val_fraction: 0.05
shuffle: false
buffer_device: auto # or cpu, to keep the buffer off the GPU
