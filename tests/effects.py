"""Small recordings of a simulated effect."""

from pathlib import Path

import numpy as np
import soundfile

RATE = 8000
TINY_EFFECT = (
    "experiment=effect",
    "data.path=in.wav",
    "data.target=out.wav",
    "data.batch_size=4",
    "data.chunk_size=32",
    "data.warm_up=8",
    "model.hidden_size=8",
    "trainer.accelerator=cpu",
    "output_dir=run",
)


def sound(seed=0, length=4000):
    """Noise whose loudness swells and fades."""
    swell = np.sin(np.arange(length) / 70) ** 2
    return (0.2 * swell * np.random.default_rng(seed).normal(size=length)).astype(np.float32)


def circuit(x, gain=5):
    """Clips, inverts and filters."""
    return np.convolve(np.tanh(gain * x), [-0.4, -0.2, -0.1])[: len(x)].astype(np.float32)


def shifted(y, delay):
    return np.pad(y, (delay, 0))[: len(y)] if delay >= 0 else np.pad(y[-delay:], (0, -delay))


def save(name, samples, rate=RATE):
    soundfile.write(name, samples, rate, "FLOAT")


def write_pair(inputs="in.wav", target="out.wav", delay=30, seed=0, gain=5):
    save(inputs, x := sound(seed))
    save(target, shifted(circuit(x, gain), delay))


def write_manifest():
    """Write `pairs.csv`, whose knob is named `Gain (dB)`."""
    for number, gain in enumerate((2, 8, 5)):
        write_pair(f"in{number}.wav", f"out{number}.wav", seed=number, gain=gain)
    rows = ["in0.wav,out0.wav,train,2,a", "in1.wav,out1.wav,train,8,b", "in2.wav,out2.wav,val,5,c"]
    Path("pairs.csv").write_text("\n".join(["path,target,split,Gain (dB),note", *rows]))
