_target_: torchnerv.data.SpotterDataModule
path: null # a manifest of recordings with one word each (CSV, JSON Lines, wav.scp); a glob or a list will do
labels: null # lines of a key and a label; null takes the manifest's, which a wav.scp lacks
val_path: null # null takes the manifest's val rows, or else val_fraction of the recordings
val_labels: null # null is labels
val_fraction: 0.1
keywords: null # the labels to spot, like [yes,no], with the others as no word; null spots all
encoding: utf-8 # of a manifest in CSV or JSON Lines

batch_size: 32 # streams side by side
chunk_size: 64 # steps of 20 ms in a batch
buffer_device: auto # or cpu, to keep the buffer off the GPU
