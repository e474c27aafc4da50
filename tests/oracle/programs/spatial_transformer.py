"""A digit classifier behind a learned affine transformation, which starts as the identity."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torchvision import datasets, transforms


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.localization = nn.Sequential(nn.Conv2d(1, 4, 7), nn.MaxPool2d(4), nn.ReLU(True), nn.Flatten())
        self.regressor = nn.Linear(4 * 5 * 5, 6)
        self.regressor.weight.data.zero_()
        self.regressor.bias.data.copy_(torch.tensor([1, 0, 0, 0, 1, 0], dtype=torch.float))
        self.conv, self.dropout, self.output = nn.Conv2d(1, 6, 5), nn.Dropout2d(), nn.Linear(6 * 12 * 12, 10)

    def forward(self, x):
        theta = self.regressor(self.localization(x)).view(-1, 2, 3)
        x = F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners=False), align_corners=False)
        return self.output(F.relu(F.max_pool2d(self.dropout(self.conv(x)), 2)).flatten(1))


def run_program(data_directory, report):
    digits = datasets.MNIST(data_directory, train=False, transform=transforms.ToTensor())
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in torch.utils.data.DataLoader(torch.utils.data.Subset(digits, range(40)), batch_size=8):
        optimizer.zero_grad()
        # Without noise, the flat background ties in max pooling, and even PyTorch's own back ends disagree.
        loss = F.cross_entropy(model(images + 0.05 * torch.randn_like(images)), labels)
        loss.backward()
        optimizer.step()
        report(loss.item())
        report(model.regressor.bias.grad.norm().item())
