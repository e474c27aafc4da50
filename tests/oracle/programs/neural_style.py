"""Neural style transfer: L-BFGS optimizes an image against content features and Gram matrices."""

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torchvision import datasets, transforms


def compute_gram_matrix(features):
    matrix = features.view(features.size(1), -1)
    return torch.mm(matrix, matrix.t()).div(features.numel())


class FeatureLoss(nn.Module):
    def __init__(self, summarize, target):
        super().__init__()
        self.summarize, self.target = summarize, summarize(target).detach()

    def forward(self, features):
        self.loss = F.mse_loss(self.summarize(features), self.target)
        return features


def run_program(data_directory, report):
    torch.set_default_device(None)
    digits = datasets.MNIST(data_directory, train=False, transform=transforms.ToTensor())
    content, style = (digits[index][0].unsqueeze(0) * 0.8 + torch.rand(1, 3, 28, 28) * 0.2 for index in (0, 1))
    model, losses = nn.Sequential(), []
    for index, layer in enumerate([nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)]):
        model.add_module(f"layer_{index}", layer)
        if isinstance(layer, nn.Conv2d):
            losses.append(FeatureLoss(compute_gram_matrix, model(style)))
            model.add_module(f"style_loss_{index}", losses[-1])
    content_loss = FeatureLoss(torch.clone, model(content))
    model.add_module("content_loss", content_loss)
    model.eval().requires_grad_(False)
    image = content.clone().requires_grad_(True)
    optimizer = optim.LBFGS([image], max_iter=4)

    def closure():
        with torch.no_grad():
            image.clamp_(0, 1)
        optimizer.zero_grad()
        model(image)
        loss = 1e5 * sum(layer.loss for layer in losses) + content_loss.loss
        loss.backward()
        report(loss.item())
        return loss

    for _ in range(2):
        optimizer.step(closure)
