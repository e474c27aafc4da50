"""The fast gradient sign method against a briefly trained digit classifier."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torchvision import datasets, transforms


def run_program(data_directory, report):
    digits = datasets.MNIST(data_directory, train=False, transform=transforms.ToTensor())
    model = nn.Sequential(nn.Conv2d(1, 4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 12 * 12, 10), nn.LogSoftmax(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    images, labels = next(iter(torch.utils.data.DataLoader(digits, batch_size=16)))
    normalize = transforms.Normalize((0.13,), (0.31,))
    for _ in range(3):
        optimizer.zero_grad()
        F.nll_loss(model(normalize(images)), labels).backward()
        optimizer.step()
    model.eval()
    for image, label in torch.utils.data.DataLoader(torch.utils.data.Subset(digits, range(3))):
        image.requires_grad = True
        loss = F.nll_loss(model(normalize(image)), label)
        model.zero_grad()
        loss.backward()
        report(loss.item())
        for epsilon in 0.05, 0.2:
            output = model(normalize(torch.clamp(image + epsilon * image.grad.data.sign(), 0, 1)))
            report(F.nll_loss(output, label).item())
            report(output.max(1, keepdim=True)[1].item())
