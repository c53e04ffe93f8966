import itertools

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.compiler.backends.c.running import Case, compare
from torchnerv.data.readers.audio import filterbanks
from torchnerv.data.readers.segments import Segment
from torchnerv.errors import UserError
from torchnerv.nn import Filterbank
from torchnerv.serialization import export_onnx


def sound(*shape):
    """Noise that swells from digital silence, and ends on a constant."""
    *_, size = shape
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    noise *= torch.logspace(-4, 0, size)
    noise[..., : size // 5], noise[..., -size // 5 :] = 0, 0.25
    return noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rate", "bins"),
    [(4099, 3), (8000, 40), (11025, 23), (16000, 80), (22050, 40), (44100, 128), (48000, 64)],
)
def test_it_gives_the_readers_features(tmp_path, rate, bins, dtype):
    soundfile.write(tmp_path / "a.wav", samples := sound(rate // 2), rate, "FLOAT")
    expected = torch.from_numpy(filterbanks(tmp_path / "a.wav", bins, Segment())[0])
    found = Filterbank(rate, bins)(samples.to(dtype))
    assert found.dtype == dtype
    assert found[[0, -1]].unique().tolist() == pytest.approx([-23 * np.log(2)])
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=5e-4)


def test_it_refuses_too_many_bins_as_the_reader_does(tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(800), 8000)
    with pytest.raises(UserError, match="num_bins=128 is too many at 8000 Hz"):
        filterbanks(tmp_path / "a.wav", 128, Segment())
    with pytest.raises(ValueError, match="num_bins=128 is too many at 8000 Hz"):
        Filterbank(8000, 128)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sampled_from([8000, 22050]), st.lists(st.integers(0, 700), min_size=1, max_size=8))
def test_chunks_of_any_sizes_give_the_whole_recordings_features(rate, sizes):
    bank, samples, state, parts = Filterbank(rate, 8), sound(2, 3, sum(sizes)).double(), None, []
    for chunk in samples.split(sizes, -1):
        features, state = bank.stream(chunk, state)
        parts.append(features)
        assert state.shape[-1] < bank.frame_size
    torch.testing.assert_close(torch.cat(parts, -2), bank(samples))


@pytest.mark.parametrize("rate", [4099, 8000, 22050])
def test_from_the_initial_state_each_hop_gives_a_frame(rate):
    bank = Filterbank(rate, 8)
    samples, state = sound(2, 9 * bank.hop), bank.initial_state(2)
    features, after = bank.stream(samples, state)
    assert (features.shape, after.shape) == ((2, 9, 8), state.shape)
    torch.testing.assert_close(features[:, 2:], bank(samples))


def test_gradients_are_right_and_finite_on_silence():
    bank = Filterbank(4000, 4)
    assert torch.autograd.gradcheck(bank, torch.randn(150).double().requires_grad_())
    (gradient,) = torch.autograd.grad(bank(x := sound(2000).requires_grad_()).sum(), x)
    assert gradient.isfinite().all()
    assert not gradient[:200].any()


def test_it_keeps_float32_under_autocast_and_for_half_samples():
    bank, samples = Filterbank(8000), sound(800).half()
    with torch.autocast("cpu", torch.float16):
        found = bank(samples)
    torch.testing.assert_close(found, bank(samples.float()))


def test_bad_arguments_are_refused():
    bank, integers = Filterbank(8000), torch.zeros(1, 800, dtype=torch.int16)
    with pytest.raises(TypeError, match="divide 16-bit samples by 32768"):
        bank.stream(integers, bank.initial_state(1))
    with pytest.raises(ValueError, match="sample_rate must be at least 4000"):
        Filterbank(16)
    with pytest.raises(ValueError, match="num_bins must be at most 512"):
        Filterbank(8000, 10**9)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = Filterbank(8000, 12)

    def forward(self, hops, state=None):
        state = self.bank.initial_state(hops.shape[0]) if state is None else state
        return self.bank.stream(hops.flatten(1), state)


@pytest.mark.parametrize("opset", [13, 20])
def test_onnx_takes_whole_recordings(tmp_path, opset):
    export_onnx(bank := Filterbank(8000, 12), sound(2, 500), tmp_path / "m.onnx", opset=opset)
    session, samples = onnxruntime.InferenceSession(tmp_path / "m.onnx"), sound(3, 4321)
    (found,) = session.run(None, {"inputs": samples.numpy()})
    np.testing.assert_allclose(found, bank(samples), rtol=0, atol=5e-4)


def test_onnx_streams(tmp_path):
    model, samples = Streaming(), sound(1, 20 * 80).view(1, 20, 80)
    export_onnx(model, samples, tmp_path / "m.onnx", axes={0: "batch", 1: "time"}, opset=13)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    state, parts = np.zeros((1, 160), np.float32), []
    for start, stop in itertools.pairwise([0, 1, 8, 20]):
        part, state = session.run(None, {"inputs": samples[:, start:stop].numpy(), "state": state})
        parts.append(part)
    np.testing.assert_allclose(np.hstack(parts), model(samples)[0], rtol=0, atol=5e-4)


@pytest.mark.parametrize("rate", [8000, 22050])
def test_c_streams(tmp_path, rate):
    bank = Filterbank(rate, 12)
    hops = sound(30 * bank.hop).view(30, 1, bank.hop)
    compare(tmp_path, Case(lambda past, x: bank.stream(x, past)[::-1], bank.initial_state(1), hops))
