_target_: torchnerv.data.SpeechDataModule
path: null # a manifest of audio (CSV, JSON Lines, wav.scp), or Kaldi, HTK or NumPy features; a glob or a list will do
labels: null # for each frame or each utterance; null takes the manifest's, which a wav.scp lacks
val_path: null # null takes the manifest's val rows, or else val_fraction of the utterances
val_labels: null # null is labels
val_fraction: 0.1
num_classes: null # null takes it from the labels
classes: null # the names in the order of their ids: a list, or a file with one on each line
normalize: true
utt2spk: null # with it, each speaker is normalised apart
tolerance: 0 # frames by which features and labels may differ, and are trimmed
on_mismatch: error # or skip

context: [5, 5]
batch_size: 256
chunk_size: null # if given, a batch is this many steps of batch_size lanes, for a recurrent model
label_delay: 0 # frames by which labels come late, which is how far such a model looks ahead
buffer_size: 81920
buffer_device: auto # or cpu, to keep the buffer off the GPU
drop_last: false
max_block_rows: null # shuffle longer utterances in pieces of this many frames

num_bins: 40 # filterbanks from audio
encoding: utf-8 # of a manifest in CSV or JSON Lines
frame_period: null # for an MLF's times, in 100 ns; null is the HTK features', or else 10 ms
array: null # the one array to take from each .npz of features
label_array: null # and of labels
allow_pipes: false # run the shell commands in Kaldi scripts of features; those of a wav.scp never run
