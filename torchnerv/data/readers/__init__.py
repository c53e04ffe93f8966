"""One file for each format. Every reader is a `Table`: utterances by key, read when asked for."""
