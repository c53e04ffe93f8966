"""Kaldi's log mel filterbank as a layer, so that a model and its exports can take samples."""

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.utils.arguments import at_least

FULL_SCALE = 32768  # Kaldi works on 16-bit values
MIN_RATE, MAX_RATE = 4000, 768_000
MIN_BINS, MAX_BINS = 3, 512
_PREEMPHASIS, _POVEY_POWER, _LOWEST_HZ, _FLOOR = 0.97, 0.85, 20, 2.0**-23


def frame_sizes(sample_rate: int) -> tuple[int, int]:
    """Return the whole samples in a frame of 25 ms, and in the 10 ms from one frame to the next."""
    return sample_rate // 40, sample_rate // 100


def _triangles(sample_rate: int, fft_size: int, num_bins: int) -> np.ndarray:
    """Return the weights `[fft_size // 2 + 1, num_bins]`, with their corners rounded as Kaldi's."""

    def mel(hertz: np.ndarray) -> np.ndarray:
        return 1127 * np.log(1 + hertz.astype(np.float32) / 700, dtype=float).astype(np.float32)

    low, high = mel(np.array([_LOWEST_HZ, sample_rate / 2]))
    corners = low + np.arange(num_bins + 2, dtype=np.float32) * ((high - low) / (num_bins + 1))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    at = mel(np.arange(fft_size // 2) * (sample_rate / fft_size))[:, None]
    weights = np.minimum((at - left) / (centre - left), (right - at) / (right - centre))
    return np.pad(weights.clip(min=0), ((0, 1), (0, 0)))


class Filterbank(nn.Module):
    """Computes Kaldi's log mel filterbank, without dither, from samples between -1 and 1.

    These are the features that `torchnerv.data.AudioReader` gives. A frame has 25 ms of samples,
    and one starts every 10 ms. Both are rounded down to whole samples, and only whole frames count.

    1. The frame is multiplied by 32,768, and its mean is subtracted.
    2. Pre-emphasis makes it `x[n] - 0.97 * x[n - 1]`.
    3. It is multiplied by Povey's window, which is the symmetric Hann window to the power of 0.85.
    4. It is padded with zeros to a power of two, and its power spectrum is taken.
    5. Triangles of height 1 sum the spectrum. They are evenly spaced and straight on the mel scale,
       `1127 * ln(1 + hertz / 700)`, and reach from 20 Hz to half the sample rate.
    6. Each feature is the natural logarithm of a sum, or of `2**-23` if that is more.

    It has no weights, and gradients pass through it. It computes in float32, or in float64 for such
    samples, also under autocast. In ONNX the transform is a matrix product, which every opset has.

    Args:
        sample_rate: In Hz, from 4,000 up.
        num_bins: The number of triangles, from 3 up to as many as the spectrum can fill.

    Attributes:
        frame_size: The samples in a frame.
        hop: The samples from one frame's start to the next one's.

    Shape:
        - input: `[..., samples]`.
        - output: `[..., frames, num_bins]`, with `1 + (samples - frame_size) // hop` frames.

    Example:
        >>> bank, samples = Filterbank(8000), torch.rand(8000) - 0.5
        >>> bank(samples).shape
        torch.Size([98, 40])
        >>> first, state = bank.stream(samples[:1234])
        >>> rest, state = bank.stream(samples[1234:], state)
        >>> torch.allclose(torch.cat([first, rest]), bank(samples))
        True
    """

    window: Tensor
    triangles: Tensor

    def __init__(self, sample_rate: int, num_bins: int = 40) -> None:
        super().__init__()
        self.sample_rate = at_least(MIN_RATE, "sample_rate", sample_rate)
        self.num_bins = at_least(MIN_BINS, "num_bins", num_bins)
        if sample_rate > MAX_RATE:
            raise ValueError(f"sample_rate must be at most {MAX_RATE}, got {sample_rate}")
        if num_bins > MAX_BINS:
            raise ValueError(f"num_bins must be at most {MAX_BINS}, got {num_bins}")
        self.frame_size, self.hop = frame_sizes(self.sample_rate)
        self.fft_size = 1 << (self.frame_size - 1).bit_length()
        # The window starts with 0, so a frame's first sample is needed only for the pre-emphasis.
        window = FULL_SCALE * np.hanning(self.frame_size)[1:] ** _POVEY_POWER
        triangles = _triangles(self.sample_rate, self.fft_size, self.num_bins)
        if not triangles.any(0).all():
            raise ValueError(
                f"num_bins={num_bins} is too many at {sample_rate} Hz: a triangle would lie "
                "between two frequencies of the spectrum"
            )
        for name, values in (("window", window), ("triangles", triangles)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def _power(self, frames: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            spectrum = torch.fft.rfft(frames, self.fft_size)
            return spectrum.real.square() + spectrum.imag.square()
        turns = np.outer(np.arange(self.frame_size - 1), np.arange(self.fft_size // 2 + 1))
        waves = np.exp(2j * np.pi / self.fft_size * turns)
        cosines, sines = (
            torch.tensor(part, dtype=frames.dtype) for part in (waves.real, waves.imag)
        )
        return (frames @ cosines.to(frames)).square() + (frames @ sines.to(frames)).square()

    def forward(self, samples: Tensor) -> Tensor:
        """Return the features of each whole frame.

        Raises:
            TypeError: The samples are not floats.
            ValueError: They have no axis.
        """
        if not samples.is_floating_point():
            raise TypeError(
                f"Filterbank takes floats from -1 to 1, got {samples.dtype}: divide 16-bit samples "
                f"by {FULL_SCALE}"
            )
        if samples.dim() == 0:
            raise ValueError("Filterbank takes [..., samples], got a single number")
        if torch.is_autocast_enabled(samples.device.type):  # the powers would overflow float16
            with torch.autocast(samples.device.type, enabled=False):
                return Filterbank.forward(self, samples)
        x = samples.to(torch.promote_types(samples.dtype, torch.float32))
        if x.shape[-1] < self.frame_size or x.numel() == 0:
            count = max(0, 1 + (x.shape[-1] - self.frame_size) // self.hop)
            return x[..., :count, None].expand(*x.shape[:-1], count, self.num_bins)
        frames = x.unfold(-1, self.frame_size, self.hop)
        frames = frames - frames.mean(-1, keepdim=True)
        frames = torch.add(frames[..., 1:], frames[..., :-1], alpha=-_PREEMPHASIS)
        power = self._power(frames * self.window.to(x.dtype))
        return (power @ self.triangles.to(x.dtype)).clamp(min=_FLOOR).log()

    def stream(self, samples: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Take the next samples of a recording, and return the frames that they complete.

        Args:
            samples: `[..., samples]`, with any number of samples.
            state: What the call before returned, or None at the recording's start.

        Returns:
            The features, and the next state: the samples from the start of the next frame on.
        """
        if state is not None and samples.is_floating_point():  # integers are refused below
            samples = torch.cat([state, samples], -1)
        features = self(samples)
        return features, samples[..., features.shape[-2] * self.hop :]

    def initial_state(self, batch_size: int) -> Tensor:
        """Return two hops of silence, after which `stream` gives one frame for each hop.

        The state then keeps its size, as an export needs. The recording's own frames start at the
        third.
        """
        return self.window.new_zeros(batch_size, 2 * self.hop)

    def extra_repr(self) -> str:
        return f"{self.sample_rate}, num_bins={self.num_bins}"
