defaults:
  - command
  - _self_
  - model: char_rnn
  - data: text
  - optimizer: rmsprop
  - scheduler: step
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: char_rnn

name: ${hydra:runtime.choices.experiment}
seed: 0
output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
checkpoint: null
init_from: null
trust_checkpoint: false
sample_length: 400
fuse: false

task:
  _target_: torchnerv.tasks.LanguageModel
loss:
  _target_: torch.nn.CrossEntropyLoss

hydra:
  help:
    template: |
      usage: torchnerv train [KEY=VALUE ...]

      Train a model, and write its checkpoints, metrics and curves to a run folder.

        experiment=NAME       char_rnn (the default), char_rnn_tuned, speech_dnn,
                              speech_dnn_binary, speech_lstm, binary_cnn, binary_net, cifar10,
                              alexnet, go, effect, forecast or spotter
        data.path=PATH        a text file or a folder; by default Python's standard library.
                              For speech, a CSV manifest of audio, or features with data.labels=PATH.
                              For images, class folders, IDX files or CIFAR-10. For Go, SGF files.
                              For an effect, a recording with data.target=PATH. For a forecast, a CSV
                              table. For a spotter, a manifest of words
        trainer.max_steps=N   how long to train; or trainer.max_epochs=N
        output_dir=PATH       the run folder; by default a new one in runs/. The same command with
                              the same folder goes on from its newest checkpoint
        checkpoint=PATH       go on with that run, given as a .ckpt file or a run folder
        init_from=PATH        start a new run from that one's weights
        seed=N                the same seed gives the same run; null draws one
        fuse=true             make the time loops of your own model fast, with torchnerv.fuse
        -m KEY=A,B            one run for each value, and a table of their metrics

      Choose one of a group with GROUP=NAME:

      $APP_CONFIG_GROUPS
      Set any key below with SECTION.KEY=VALUE:

      $CONFIG
