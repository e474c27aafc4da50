"""A network with a block of its own, trained by a hand-written loop to see which way noisy stripes run.

    python examples/custom_model.py --epochs 5

To run it on PyTorch, replace `lamina` with `torch` in the imports.
"""

import argparse
import copy

import numpy as np

from lamina import manual_seed, nn, no_grad, optim, tensor, zeros
from lamina.nn import functional as F

DIRECTIONS = 8


def draw_stripes(count, rng, size=16):
    """Images (count, 1, size, size) of stripes under noise as strong as they are, and their directions."""
    labels = rng.integers(DIRECTIONS, size=count)
    angle = labels[:, None, None, None] * np.pi / DIRECTIONS
    rows, columns = np.mgrid[:size, :size]
    across = rows * np.cos(angle) + columns * np.sin(angle)
    stripes = np.sin(rng.uniform(0.8, 1.4, angle.shape) * across + rng.uniform(0, 2 * np.pi, angle.shape))
    return (stripes + rng.normal(0, 0.7, stripes.shape)).astype(np.float32), labels


class GatedBlock(nn.Module):
    """A residual block that weighs its channels by what the whole image holds."""

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.gate = nn.Linear(channels, channels)
        self.strength = nn.Parameter(zeros(1))  # The block starts as the identity.

    def forward(self, x):
        features = F.silu(self.norm(self.conv(x)))
        weights = self.gate(features.mean(dim=(2, 3))).sigmoid()
        return x + self.strength * weights[:, :, None, None] * features


class Net(nn.Module):
    def __init__(self, channels=16, depth=2):
        super().__init__()
        self.stem = nn.Conv2d(1, channels, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(GatedBlock(channels) for _ in range(depth))
        self.head = nn.Linear(channels, DIRECTIONS)

    def forward(self, x):
        x = F.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        x = F.adaptive_avg_pool2d(x, 1)
        return self.head(x.view(x.size(0), -1))


def accuracy(model, images, labels):
    model.eval()
    with no_grad():
        return float((model(tensor(images)).argmax(dim=1).numpy() == labels).mean())


def main(epochs):
    manual_seed(0)
    rng = np.random.default_rng(0)
    (images, labels), validation, test = (draw_stripes(count, rng) for count in (1024, 256, 256))

    model = Net()
    optimizer = optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-4, nesterov=True)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
    best_score, best_state = -1.0, model.state_dict()
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in rng.permutation(len(images)).reshape(-1, 32):
            loss = F.cross_entropy(model(tensor(images[batch])), tensor(labels[batch]), label_smoothing=0.05)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
        schedule.step()
        score = accuracy(model, *validation)
        print(f"epoch {epoch}: loss {loss.item():.3f}, validation accuracy {score:.3f}")
        if score > best_score:
            best_score, best_state = score, copy.deepcopy(model.state_dict())

    model.load_state_dict(best_state)
    print(f"test accuracy {accuracy(model, *test):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a custom model with a hand-written loop.")
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args().epochs)
