"""Data loading, plotting and the training loop that the notebooks share. Notebook 1 explains the loop."""

import matplotlib.pyplot as plt
import numpy as np

import lamina
from lamina.data import open_data
from lamina.nn import functional as F


def load_digits(split):
    """Returns the embedded digits of `split`: float32 images of shape (count, 1, 28, 28) from 0 to 1, and labels."""
    samples = getattr(open_data(), split)
    pixels = np.stack([lamina.read_image(samples.image(index), channels=1) for index in range(len(samples))])
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255, samples.labels.astype(np.int64)


def show_images(images, signed=False):
    """Draws the 2-D arrays of {title: array} in a row. With `signed`, red is positive, white zero and blue negative."""
    _, grid = plt.subplots(1, len(images), figsize=(1.9 * len(images), 2.2), layout="constrained", squeeze=False)
    for axes, (title, image) in zip(grid[0], images.items(), strict=True):
        limit = float(np.abs(image).max()) or 1
        axes.imshow(image, cmap="RdBu_r" if signed else "gray", vmin=-limit if signed else 0, vmax=limit)
        axes.set_title(title, fontsize=10)
        axes.set(xticks=[], yticks=[])
    plt.show()


def plot_curves(curves, xlabel, ylabel, yscale="linear"):
    """Draws a line for each entry of {label: {x: y}}."""
    _, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), ".-", label=label)
    axes.set(xlabel=xlabel, ylabel=ylabel, yscale=yscale)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


def train_model(model, inputs, targets, step_count, lr=0.01, loss_function=F.cross_entropy, batch_size=32):
    """Trains with Adam and a decaying learning rate. Returns {step: mean loss} for each interval of 20 steps."""
    optimizer = lamina.optim.Adam(model.parameters(), lr)
    scheduler = lamina.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    generator, losses = np.random.default_rng(0), []
    model.train()
    for _ in range(step_count):
        indices = generator.integers(len(inputs), size=batch_size)
        loss = loss_function(model(lamina.tensor(inputs[indices])), lamina.tensor(targets[indices]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    model.eval()
    return {step: float(np.mean(losses[step - 20 : step])) for step in range(20, step_count + 1, 20)}


@lamina.no_grad()
def compute_outputs(model, inputs):
    """Runs `model` on a NumPy batch, without recording gradients."""
    return model(lamina.tensor(inputs)).numpy()


def compute_accuracy(model, images, labels):
    """Returns the fraction of `images` whose largest logit is that of their label."""
    return float(np.mean(compute_outputs(model, images).argmax(1) == labels))
