"""What the experiments share: their options, a training loop, and their figure and numbers."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lamina
from lamina.data import Batches, Preprocessing, open_data
from lamina.nn import functional as F


def parse_options(claim, photos=False):
    parser = argparse.ArgumentParser(description=claim)
    parser.add_argument("out", type=Path, help="the directory for the figure and the numbers")
    parser.add_argument("--quick", action="store_true", help="a tiny run, whose numbers mean nothing")
    if photos:
        parser.add_argument("--data", help="default: cifar10, or the embedded digits with --quick")
    lamina.manual_seed(0)
    return parser.parse_args()


def load_data(options):
    """Images and labels for training, then for testing."""
    data = open_data(getattr(options, "data", None) or ("cifar10" if "data" in options and not options.quick else None))
    preprocessing = Preprocessing.for_samples(data.train)
    for part, max_count in (data.train, 10_000), (data.evaluation_split, 1000):
        indices = part.take(np.random.default_rng(0).permutation(len(part))[: 16 if options.quick else max_count])
        yield Batches(indices, preprocessing, len(indices)).batch(0, 0)[:2]


def train_network(net, x, y, steps, batch=64, optimizer=None, augment=lambda images: images):
    """Returns each step's loss. The learning rate rises, then falls to zero."""
    optimizer = optimizer or lamina.optim.Adam(net.parameters(), 0.01)
    peak, random, losses = optimizer.param_groups[0]["lr"], np.random.default_rng(0), []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak * float(np.interp(step + 0.5, [0, steps / 5, steps], [0, 1, 0]))
        rows = random.integers(len(x), size=batch)
        loss = F.cross_entropy(net.train()(lamina.tensor(augment(x[rows]))), lamina.tensor(y[rows]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@lamina.no_grad()
def accuracy(net, x, y, batch=100, training=False):
    net.train(training)
    scores = [net(lamina.tensor(x[first : first + batch])).numpy() for first in range(0, len(x), batch)]
    return float(np.mean(np.concatenate(scores).argmax(1) == y))


def write_results(options, name, numbers, axis_labels, images=None):
    """`numbers` holds a panel for each title: bars for {name: value}, lines for {name: {x: value}}.

    `axis_labels` holds the x and y labels of each of those panels.
    """
    axis_labels = [*axis_labels, *[("column", "row")] * len(images or {})]
    panels = [*numbers.items(), *(images or {}).items()]
    rows, columns = -(-len(panels) // 4), min(len(panels), 4)
    figure = Figure((4.5 * columns, 3.6 * rows), layout="constrained")
    for index, ((title, values), (xlabel, ylabel)) in enumerate(zip(panels, axis_labels, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index, title=title, xlabel=xlabel, ylabel=ylabel)
        if isinstance(values, np.ndarray):
            axes.imshow(values, cmap="gray")
        elif isinstance(next(iter(values.values())), dict):
            for label, curve in values.items():
                axes.plot(list(curve), list(curve.values()), ".-", label=label)
            axes.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
        else:
            axes.bar_label(axes.barh(list(values), list(values.values())), fmt="%.3g", padding=3)
            axes.margins(x=0.25)
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / f"{name}.png")
    (options.out / f"{name}.json").write_text(json.dumps(numbers, indent=1), encoding="utf-8")
