"""A variational autoencoder of digits."""

import torch
from torch import nn, optim
from torch.nn import functional as F
from torchvision import datasets, transforms


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 24), nn.ReLU(), nn.Linear(24, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 784))

    def forward(self, x):
        mean, log_variance = self.encoder(x.view(-1, 784)).chunk(2, dim=1)
        latent = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        return torch.sigmoid(self.decoder(latent)), mean, log_variance


def run_program(data_directory, report):
    digits = datasets.MNIST(data_directory, train=False, transform=transforms.ToTensor())
    model = Autoencoder()
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    for images, _ in torch.utils.data.DataLoader(torch.utils.data.Subset(digits, range(80)), batch_size=16):
        optimizer.zero_grad()
        reconstruction, mean, log_variance = model(images)
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        loss = F.binary_cross_entropy(reconstruction, images.view(-1, 784), reduction="sum") + divergence
        loss.backward()
        optimizer.step()
        report(loss.item())
    with torch.no_grad():
        report(torch.sigmoid(model.decoder(torch.randn(4, 4))).mean().item())
