_target_: torchnerv.go.GoDataModule
path: null # SGF files in a folder or a tar archive; a glob or a list will do
val_path: null # null takes val_fraction of the games
val_fraction: 0.01

batch_size: 64
buffer_size: 1048576 # positions of 361 bytes
buffer_device: auto # or cpu, to keep the buffer off the GPU
