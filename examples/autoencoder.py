"""A convolutional autoencoder that learns to take the noise out of images of discs.

    python examples/autoencoder.py --epochs 10

To run it on PyTorch, replace `lamina` with `torch` in the imports.
"""

import argparse

import numpy as np

from lamina import manual_seed, nn, no_grad, optim, randn_like, tensor
from lamina.utils.data import DataLoader, TensorDataset

NOISE = 0.4


def draw_discs(count, rng, size=24):
    """Images (count, 1, size, size) of two white discs on black."""
    rows, columns = np.mgrid[:size, :size]
    y, x = rng.uniform(4, size - 4, (2, count, 2, 1, 1))
    radius = rng.uniform(3, 6, (count, 2, 1, 1))
    return (np.hypot(rows - y, columns - x) < radius).any(axis=1, keepdims=True).astype(np.float32)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 8, 3, stride=2, padding=1),  # Half as many numbers as the image has pixels.
            nn.ReLU(),
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(8, 16, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
        )

    def forward(self, images):
        """For each pixel, the log-odds that it is white."""
        return self.decoder(self.encoder(images))


def main(epochs):
    manual_seed(0)
    rng = np.random.default_rng(0)
    loader = DataLoader(TensorDataset(tensor(draw_discs(1024, rng))), batch_size=32, shuffle=True)
    test = tensor(draw_discs(128, rng))
    noisy_test = test + NOISE * randn_like(test)

    model = Autoencoder()
    criterion = nn.BCEWithLogitsLoss()
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    print(f"squared error of the noisy images {((noisy_test - test) ** 2).mean().item():.4f}")
    for epoch in range(1, epochs + 1):
        for (clean,) in loader:
            loss = criterion(model(clean + NOISE * randn_like(clean)), clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with no_grad():
            error = ((model(noisy_test).sigmoid() - test) ** 2).mean().item()
        print(f"epoch {epoch}: squared error {error:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a denoising autoencoder.")
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args().epochs)
