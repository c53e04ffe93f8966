_target_: torchnerv.data.ImageDataModule
path: null # a folder of class folders, or of train and val or test; IDX files; a CIFAR-10 archive
dataset: null # cifar10 or fashion_mnist, where no path is given
val_path: null # null takes the path's own validation or test set, or else val_fraction
val_fraction: 0.1
size: null # a side or [rows, columns], to scale and cut all images to; null takes them as they are
channels: null # 1 or 3; null is 3 for image files
normalize: true # or mean, to subtract that alone, or false

batch_size: 128
buffer_size: null # images; null is 1 GiB of them
buffer_device: auto # or cpu, to keep the buffer off the GPU
