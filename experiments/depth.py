"""plain56 trains worse than plain20 while resnet56 does not; original against pre-activation blocks."""

import numpy as np
from common import accuracy, load_data, parse_options, train_network, write_results

from lamina import models, optim

options = parse_options(__doc__, photos=True)
(x, y), test = load_data(options)
steps, batch = (1, 2) if options.quick else (700, 32)
losses, scores = {}, {}
for name in ["plain20"] if options.quick else ["plain20", "plain56", "resnet20", "resnet56", "preact-resnet56"]:
    net = models.create(name, in_channels=x.shape[1])
    history = train_network(net, x, y, steps, batch, optim.SGD(net.parameters(), 0.03, momentum=0.9))
    losses[name] = {step: float(np.mean(history[step : step + 50])) for step in range(0, steps, 50)}
    scores[name] = accuracy(net, *test)
axis_labels = [("step", "cross-entropy, mean of 50 steps"), ("fraction correct", "network")]
write_results(options, "depth", {"Training loss by step": losses, "Test accuracy": scores}, axis_labels)
