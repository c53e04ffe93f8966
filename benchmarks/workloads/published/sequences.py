"""Tagging, spiking, speech, recurrent cells and state-space models."""

import torch
from torch import nn

from .workload import Case, workload


@workload("Tagging", "pytorch-crf", "CRF, 32 sentences of up to 60 words, 17 tags")
def crf() -> Case:
    from torchcrf import CRF

    emissions, tags = torch.randn(60, 32, 17, requires_grad=True), torch.randint(17, (60, 32))
    mask = torch.arange(60)[:, None] < torch.randint(20, 61, (32,))
    return Case(CRF(17), lambda model: model(emissions, tags, mask, reduction="mean"), torch.neg)


@workload("Spiking", "spikingjelly", "LIF network, 2 layers of 128, 32 rows of 100 steps")
def spikingjelly() -> Case:
    from spikingjelly.activation_based import functional, neuron

    layers = [nn.Linear(64, 128), neuron.LIFNode(step_mode="m")]
    layers += [nn.Linear(128, 128), neuron.LIFNode(step_mode="m"), nn.Linear(128, 20)]
    currents = 4 * torch.randn(100, 32, 64)

    def run(model: nn.Module) -> torch.Tensor:
        functional.reset_net(model)
        return model(currents)

    return Case(nn.Sequential(*layers), run)


@workload("Spiking", "norse", "Recurrent LIF network, 128 neurons, 32 rows of 100 steps")
def norse() -> Case:
    from norse.torch import LI, LIFRecurrent, SequentialState

    network = SequentialState(LIFRecurrent(64, 128), nn.Linear(128, 20), LI())
    currents = 4 * torch.randn(100, 32, 64)
    return Case(network, lambda model: model(currents)[0])


@workload("Speech", "speechbrain", "Light GRU, 2 layers of 128, 8 clips of 200 frames")
def ligru() -> Case:
    from speechbrain.nnet.RNN import LiGRU

    frames = torch.randn(8, 200, 40)
    return Case(LiGRU(128, frames.shape, num_layers=2), lambda model: model(frames)[0])


@workload("Speech", "speechbrain", "Attention decoder, 8 rows of 60 tokens over 100 frames")
def attention_decoder() -> Case:
    from speechbrain.nnet.RNN import AttentionalRNNDecoder

    sizes = {"hidden_size": 128, "attn_dim": 64, "enc_dim": 128, "input_size": 64}
    decoder = AttentionalRNNDecoder("gru", "content", num_layers=1, **sizes)
    tokens, encoded = torch.randn(8, 60, 64), torch.randn(8, 100, 128, requires_grad=True)
    lengths = torch.linspace(1, 0.6, 8)
    return Case(decoder, lambda model: model(tokens, encoded, lengths)[0])


@workload("Speech", "torchaudio", "Tacotron 2, 128 units, 8 rows of 100 frames")
def tacotron() -> Case:
    from torchaudio.models import Tacotron2

    rate = 0.1 if torch.get_default_dtype() == torch.float32 else 0.0  # no draws in the check
    model = Tacotron2(
        symbol_embedding_dim=64,
        encoder_embedding_dim=64,
        prenet_dim=64,
        attention_rnn_dim=128,
        attention_hidden_dim=32,
        attention_dropout=rate,
        decoder_rnn_dim=128,
        decoder_dropout=rate,
        postnet_embedding_dim=64,
    )
    text = torch.randint(100, (8, 40)), torch.arange(40, 32, -1)
    speech = torch.randn(8, 80, 100), torch.full((8,), 100)
    return Case(model, lambda model: model(*text, *speech)[1] - speech[0])


@workload("Continuous-time cells", "ncps", "LTC, 32 neurons, 16 rows of 64 steps")
def ltc() -> Case:
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    series = torch.randn(16, 64, 8)
    model = LTC(8, AutoNCP(32, 4)).to(series.dtype)
    return Case(model, lambda model: model(series)[0])


@workload("Recurrent cells", "torchrecurrent", "LEM, 128 units, 16 rows of 200 steps")
def lem() -> Case:
    from torchrecurrent import LEM

    series = torch.randn(200, 16, 32)
    return Case(LEM(32, 128), lambda model: model(series)[0])


@workload("Recurrent cells", "xlstm", "sLSTM, 128 units in 4 heads, 8 rows of 128 steps")
def slstm() -> Case:
    from xlstm import sLSTMLayer, sLSTMLayerConfig

    series = torch.randn(8, 128, 128)
    dtype = str(series.dtype).removeprefix("torch.")
    config = sLSTMLayerConfig(
        embedding_dim=128, backend="vanilla", dtype=dtype, recurrent_weight_init="standard"
    )
    return Case(sLSTMLayer(config), lambda model: model(series))


@workload("State-space models", "mambapy", "Mamba, 2 layers of 64, 4 rows of 128 steps")
def mamba() -> Case:
    from mambapy.mamba import Mamba, MambaConfig

    series = torch.randn(4, 128, 64)
    return Case(Mamba(MambaConfig(64, n_layers=2, pscan=False)), lambda model: model(series))
