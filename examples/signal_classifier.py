"""A 1-D convolutional network that tells noisy sine, square and sawtooth waves apart, at any pitch and phase.

    python examples/signal_classifier.py --epochs 10

To run it on PyTorch, replace `lamina` with `torch` in the imports.
"""

import argparse

import numpy as np

from lamina import manual_seed, nn, no_grad, optim, tensor
from lamina.utils.data import DataLoader, TensorDataset, random_split


def make_waves(count, length=128):
    """Signals (count, 1, length) of equal power, and their classes."""
    rng = np.random.default_rng(0)
    phase = (rng.uniform(3, 8, (count, 1)) * np.linspace(0, 1, length) + rng.random((count, 1))) % 1
    shapes = np.stack([np.sin(2 * np.pi * phase), np.sign(phase - 0.5), phase - 0.5])
    labels = rng.integers(len(shapes), size=count)
    waves = shapes[labels, np.arange(count)]
    waves = waves / waves.std(axis=1, keepdims=True) + rng.normal(0, 0.3, waves.shape)
    return TensorDataset(tensor(waves[:, None].astype(np.float32)), tensor(labels))


def make_stage(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv1d(in_channels, out_channels, 7, padding="same", bias=False),
        nn.BatchNorm1d(out_channels),
        nn.ReLU(),
        nn.MaxPool1d(2),
    )


def main(epochs):
    manual_seed(0)
    training, test = random_split(make_waves(1280), [1024, 256])
    loader = DataLoader(training, batch_size=32, shuffle=True)

    model = nn.Sequential(
        make_stage(1, 16), make_stage(16, 32), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 3)
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, epochs=epochs, steps_per_epoch=len(loader))
    for epoch in range(1, epochs + 1):
        model.train()
        for signals, labels in loader:
            optimizer.zero_grad()
            criterion(model(signals), labels).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with no_grad():
            right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(test, batch_size=128))
        print(f"epoch {epoch}: test accuracy {right / len(test):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a classifier of waveforms.")
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args().epochs)
