# A filterbank and a GRU, which take samples and give the probability of each word every 20 ms.
_target_: torchnerv.models.Spotter
sample_rate: null # from the data
words: null # from the data
hidden_size: 128
num_layers: 2
num_bins: 40
threshold: 0.5 # the probability from which a word counts as found
