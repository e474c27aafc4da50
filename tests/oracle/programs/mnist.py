"""A digit classifier with a step schedule, evaluation and a saved state."""

import io

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.optim.lr_scheduler import StepLR
from torchvision import datasets, transforms


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 3)
        self.dropout, self.output = nn.Dropout(0.25), nn.Linear(8 * 12 * 12, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        return F.log_softmax(self.output(torch.flatten(self.dropout(x), 1)), dim=1)


def run_program(data_directory, report):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.13,), (0.31,))])
    digits = datasets.MNIST(data_directory, train=False, transform=transform)
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(digits, range(48)), batch_size=16)
    model = Classifier().to(device)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(2):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.nll_loss(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            report(loss.item())
        scheduler.step()
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    restored = Classifier().eval()
    restored.load_state_dict(torch.load(file, map_location=lambda storage, location: storage))
    with torch.no_grad():
        for images, labels in loader:
            output = restored(images)
            report(F.nll_loss(output, labels, reduction="sum").item())
            report(output.argmax(dim=1, keepdim=True).eq(labels.view(-1, 1)).sum().item())
