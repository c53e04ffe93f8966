defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
output: ???
overwrite: false
level: null
subtract_priors: false
columns: null
split: null

# null keeps the checkpoint's value.
fuse: null
data:
  path: null
  split: null
  knobs: null
  utt2spk: null
  batch_size: null
  encoding: null
  time: null
  decimal: null
  date_order: null
  missing: null
  array: null
  allow_pipes: null

trainer:
  accelerator: auto

hydra:
  help:
    template: |
      usage: torchnerv predict checkpoint=PATH data.path=PATH output=FILE [KEY=VALUE ...]

      Write labels for speech or images, a speech model's log posteriors, the result of a recipe for
      signals, or a row of outputs for each row of your own data.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
                                (which for forecast has the best weights)
        data.path=PATH          a manifest or features, which need no labels; by default training's.
                                For an image model, image files or a folder of them
        +data.KEY=VALUE         any other key of your own data
        split=predict|test|val  only that set of your own DataModule
        data.split=NAME         only a manifest's train, val or test rows
        output=FILE.csv         labels, the values of a regression, a forecast, or spotted words
        output=FILE.npy         the raw outputs for your own data, or for speech
        output=FILE.ark         log posteriors for each frame, as a Kaldi archive
        output=FILE.wav         an effect's sound, with data.knobs=[VALUE,...] if it has any
        level=frame|utterance   what a row is; by default what the training labels were for
        columns=labels|values   what a CSV of your own data has; by default what its loss implies
        subtract_priors=true    less the log priors counted in training, as a decoder needs them
        overwrite=true          replace an output that exists
        fuse=true|false         apply torchnerv.fuse to your own model; by default as in training
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn

      All keys (null keeps the checkpoint's value):

      $CONFIG
