"""The model and the metric of speech.yaml. Put your own model in `build`."""

import wave
from pathlib import Path

import torch

WINDOWS = (128, 512)


class Voice(torch.nn.Module):
    """Says each byte of a text as one stretch of sound."""

    def __init__(self, samples_per_byte):
        super().__init__()
        self.sounds = torch.nn.Embedding(256, samples_per_byte)

    def forward(self, text):
        codes = torch.tensor(list(text.encode()), device=self.sounds.weight.device)
        return self.sounds(codes).tanh().flatten()


def build(run_args):
    return Voice(run_args["model"]["samples_per_byte"])  # from training/config.yaml


def spectral_loss(audio, reference):
    """The mean distance between log-magnitude spectra, at two resolutions."""
    length = min(len(audio), len(reference))
    losses = []
    for size in WINDOWS:
        pair = torch.stack([audio[:length], reference[:length]])
        spectra = torch.stft(pair, size, window=torch.hann_window(size), return_complex=True)
        ours, theirs = (spectra.abs() + 1e-5).log()
        losses.append((ours - theirs).abs().mean())
    return torch.stack(losses).mean()


@torch.no_grad()
def evaluate(ctx):
    losses = []
    for path in sorted(Path(ctx.options["folder"]).glob("*.wav")):
        with wave.open(str(path)) as file:
            form, frames = file.getparams(), bytearray(file.readframes(file.getnframes()))
        audio = ctx.model(path.with_suffix(".txt").read_text().strip()).float().cpu()
        losses.append(spectral_loss(audio, torch.frombuffer(frames, dtype=torch.int16) / 32767))
        with wave.open(str(ctx.output_dir / path.name), "wb") as file:
            file.setparams(form)
            file.writeframes((audio * 32767).short().numpy().tobytes())
    return {"spectral_loss": losses}
