import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.effects import RATE, circuit, shifted, sound
from torchnerv.data.signals.delay import Arrival, arrival, delays


def notes(rate):
    """Decaying tones, whose periods all look alike."""
    t = np.arange(rate // 4) / rate
    return np.concatenate(
        [0.4 * np.sin(2 * np.pi * f * t) * np.exp(-9 * t) for f in (110, 220, 165)]
    )


def low_passed(y):
    for _ in range(4):
        y = np.convolve(y, 0.5 ** np.arange(1, 20))[: len(y)]
    return y


EFFECTS = {
    "inverting": circuit,
    "rectifying": np.abs,
    "square and dull": lambda x: low_passed(np.tanh(300 * x)),
    "with a louder echo": lambda x: 0.7 * x + shifted(x, 15),
}


@settings(max_examples=60)
@given(
    effect=st.sampled_from(list(EFFECTS)),
    tonal=st.booleans(),
    delay=st.integers(-900, 900),
    level=st.sampled_from([1e-5, 1, 3e4]),
)
def test_the_target_never_leads_and_hardly_lags(effect, tonal, delay, level):
    x = np.pad(notes(RATE) if tonal else sound(), 1000)
    found = arrival(level * x, level * shifted(EFFECTS[effect](x), delay), RATE)
    assert found.clarity > 1
    assert -(6 if tonal else 3) <= delays([found], RATE)[0] - delay <= 0


def test_the_stretch_with_sound_is_found_in_a_long_recording():
    x = np.pad(sound(), (2**21, 5000))
    assert arrival(x, shifted(circuit(x), 4321), RATE).peak == 4321


def test_a_guess_is_aligned_by_its_strong_bands():
    hiss = 1e-2 * np.diff(sound(length=6001))  # which the guess has two samples late
    y = notes(RATE) + hiss
    guess = torch.from_numpy(notes(RATE) + shifted(hiss, 2))[None]
    assert arrival(y, shifted(y, 40), RATE, lambda _: guess).peak == 40


def test_unrelated_recordings_are_unclear():
    assert arrival(sound(0), circuit(sound(1)), RATE).clarity < 1


def test_pairs_that_agree_share_a_delay_and_others_keep_their_own():
    found = [Arrival(38, 41, 5), Arrival(37, 40, 9), Arrival(20, 90, 2), Arrival(199, 200, 4)]
    assert delays(found, 48000) == [33, 33, 33, 193]


@pytest.mark.parametrize("rate", [8000, 96000])
def test_a_steady_tone_gets_a_delay_that_is_not_late(rate):
    x = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    assert delays([arrival(x, shifted(circuit(x), 50), rate)], rate)[0] <= 50
