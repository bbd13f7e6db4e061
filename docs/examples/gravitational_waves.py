"""Find inspirals in three months of a space detector's data, with a 1-D network.

A record is two channels of 262,144 whitened samples, one every 30 s, as from TianQin. All the data
are simulated. The noise is white and Gaussian. The signals are chirps with harmonics: an analytic
stand-in for extreme-mass-ratio inspirals, with no precession and no motion of the detector.

The network is compared with the record's total power, and with a matched filter that is told the
true waveform. That filter is the limit for any method: a real search has to try many waveforms,
and pays for them with a higher threshold.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from training import step_time, train_one_cycle

import fastphys.torch

SAMPLES, INTERVAL = 262_144, 30.0  # seconds between samples
SHORT, BATCH = 8192, 16  # the training records' length, and how many make a step
BANDS, TAPS, BINS = 14, 63, 8
ROC_SNR = 32


def chirp(samples, rng):
    """A random inspiral (2, samples), of unit norm: times ρ, it has a signal-to-noise ratio ρ."""
    orbit = rng.uniform(0.8e-3, 2e-3)  # the first orbital frequency, in Hz
    merger = rng.uniform(1.4, 4)  # the time left, in lengths of the record
    eccentricity, cos_tilt = rng.uniform(0.1, 0.6), rng.uniform(-1, 1)
    left = 1 - torch.arange(samples, dtype=torch.float64) / (merger * samples)
    # The quadrupole formula: frequency goes as left^(-3/8), and amplitude as left^(-1/4).
    turns = 8 / 5 * orbit * INTERVAL * merger * samples * (1 - left ** (5 / 8))
    phase, wave = 2 * np.pi * turns.frac().float(), torch.zeros(2, samples)
    for harmonic in 2, 3, 4, 5:
        angle, weight = harmonic * phase + rng.uniform(0, 2 * np.pi), eccentricity ** (harmonic - 2)
        wave[0] += weight * (1 + cos_tilt**2) / 2 * angle.cos()
        wave[1] += weight * cos_tilt * angle.sin()
    turn = rng.uniform(0, 2 * np.pi)  # each channel sees a mixture of the two polarisations
    mixture = torch.tensor([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]).float()
    wave = mixture @ wave * left.float().rsqrt().sqrt()
    return wave / wave.square().sum().sqrt()


class UnitNorm(nn.Module):
    """Keeps each filter's response to white noise at one, while its shape is learnt."""

    def forward(self, weight):
        return nn.functional.normalize(weight, dim=(1, 2))


class Network(nn.Module):
    """A bank of filters, their amplitudes in a few stretches of time, and layers to read those."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(2, 2 * BANDS, TAPS, padding="same", bias=False)
        # They start as band-pass filters, for circular polarisation of either hand.
        hertz = torch.linspace(1.8e-3, 9e-3, BANDS)
        angle = 2 * np.pi * INTERVAL * torch.cat([hertz, -hertz])[:, None] * torch.arange(TAPS)
        self.filters.weight.data = torch.stack([angle.cos(), angle.sin()], 1) * torch.hann_window(
            TAPS
        )
        nn.utils.parametrize.register_parametrization(self.filters, "weight", UnitNorm())
        self.reader = nn.Sequential(
            *(nn.Conv1d(2 * BANDS, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 3), nn.ReLU()),
            *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 1)),
        )

    def forward(self, records):
        """The log-odds that each record holds a signal."""
        stretches = self.filters(records).unflatten(2, (BINS, -1))
        amplitude = torch.linalg.vector_norm(stretches, dim=3)
        excess = amplitude / amplitude.mean((1, 2), keepdim=True) - 1
        # Scaled so that noise looks the same in a record of any length.
        return self.reader(excess * (stretches.shape[3] / TAPS) ** 0.5)[:, 0]


def training_batch(rng):
    """Short records, half of them with a signal.

    Excess power stands out from the noise by ρ² / √samples. So a short record with the same sweep
    of frequency, and a ρ that keeps this ratio, teaches what a whole one would for far less work.
    """
    records, labels = torch.randn(BATCH, 2, SHORT), torch.arange(BATCH) % 2.0
    for record in records[1::2]:
        record += rng.uniform(25, 60) * (SHORT / SAMPLES) ** 0.25 * chirp(SHORT, rng)
    return records, labels


def train_step(network, optimiser, records, labels):
    loss = nn.functional.binary_cross_entropy_with_logits(network(records), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@torch.no_grad()
def trials(network, snr, count, rng):
    """Each method's scores for `count` new records of the full length."""
    scores = []
    for index in range(count):
        if snr or index == 0:  # against noise alone, one template is as good as another
            wave = chirp(SAMPLES, rng)
        record = torch.randn(2, SAMPLES) + snr * wave
        scores.append([network(record[None])[0], record.square().sum(), (record * wave).sum()])
    return dict(zip(["network", "total power", "matched filter"], np.array(scores).T))


def read_record(path):
    record = np.load(path)
    record = record.T if record.shape == (SAMPLES, 2) else record
    if record.shape != (2, SAMPLES):
        raise SystemExit(f"{path} has shape {record.shape}; expected (2, {SAMPLES})")
    spread = record.std(axis=1, keepdims=True, dtype=float)
    if not np.all(spread > 0):
        raise SystemExit(f"{path} has a NaN or a constant channel; expected whitened samples")
    return torch.tensor(record / spread).float()


def draw(noise, signals, detected, path):
    figure, (roc, curve) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    snrs = list(signals)
    for name, scores in noise.items():
        thresholds = np.sort(scores)[::-1]
        found = (signals[ROC_SNR][name] > thresholds[:, None]).mean(axis=1)
        roc.semilogx(100 * np.arange(1, len(scores) + 1) / len(scores), 100 * found)
        curve.semilogx(snrs, detected[name], "o-", label=name)
    roc.set(xlabel="false alarms [%]", ylabel="detections [%]", title=f"ROC at SNR {ROC_SNR}")
    curve.set(xlabel="SNR", title="At 1% false alarms")
    curve.set_xticks(snrs, snrs)
    curve.minorticks_off()
    curve.sharey(roc)
    curve.legend()
    figure.savefig(path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help=f"an npy of whitened data (2, {SAMPLES}) to score")
    parser.add_argument("--quick", action="store_true", help="train briefly, and test on less")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    steps, noise_count, signal_count = (250, 100, 30) if args.quick else (2000, 1000, 200)
    snrs = [8, 32, 64] if args.quick else [2, 4, 8, 16, 24, 32, 48, 64]
    own = read_record(args.file) if args.file else None

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    network, batch = Network(), training_batch(rng)
    print(f"step without accelerate: {step_time(train_step, network, *batch):.1f} ms")
    fastphys.torch.accelerate(network)
    print(f"step with accelerate: {step_time(train_step, network, *batch):.1f} ms")

    train_one_cycle(train_step, network, lambda: training_batch(rng), steps, peak_rate=5e-3)

    rng = np.random.default_rng(1000)  # for the test, and nothing else
    torch.manual_seed(1000)
    noise = trials(network, 0, noise_count, rng)
    signals = {snr: trials(network, snr, signal_count, rng) for snr in snrs}
    detected = {}
    for name, scores in noise.items():
        threshold = np.quantile(scores, 0.99)
        detected[name] = [100 * np.mean(signals[snr][name] > threshold) for snr in snrs]
        area = np.mean(signals[ROC_SNR][name][:, None] > scores)
        print(f"{name} ROC area at SNR {ROC_SNR}: {area:.3f}")
        for snr, share in zip(snrs, detected[name]):
            print(f"{name} detections at SNR {snr}: {share:.0f} %")
    if own is not None:
        louder = np.sum(noise["network"] >= network(own[None]).item())
        print(
            f"false-alarm probability of the file: {100 * (louder + 1) / (noise_count + 1):.2f} %"
        )
    draw(noise, signals, detected, args.output / "gravitational_waves.png")


if __name__ == "__main__":
    main()
