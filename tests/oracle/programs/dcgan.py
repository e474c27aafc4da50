"""A deep convolutional GAN, whose discriminator accumulates the gradients of two backward passes."""

import torch
import torch.backends.cudnn as cudnn
import torch.multiprocessing
import torch.nn as nn
import torch.utils.data
from torchvision import datasets, transforms


def initialize_weights(module):
    if "Conv" in type(module).__name__:
        nn.init.normal_(module.weight, 0.0, 0.02)


def run_program(data_directory, report):
    cudnn.benchmark = True
    transform = transforms.Compose([transforms.Resize(16), transforms.ToTensor(), transforms.Normalize((0.5,), (0.5,))])
    digits = torch.utils.data.Subset(datasets.MNIST(data_directory, train=False, transform=transform), range(32))
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(6, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.ConvTranspose2d(4, 1, 4, 2, 1, bias=False), nn.Tanh()),
    ).apply(initialize_weights)
    discriminator = nn.Sequential(
        *(nn.Conv2d(1, 4, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(4, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(8, 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0)),
    ).apply(initialize_weights)
    criterion = nn.BCELoss()
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    for real, _ in torch.utils.data.DataLoader(digits, batch_size=8):
        if real.is_cuda or real.is_xpu:
            raise AssertionError("The batch must be on the CPU.")
        discriminator.zero_grad()
        labels = torch.full((len(real),), 1.0, dtype=real.dtype)
        real_loss = criterion(discriminator(real), labels)
        real_loss.backward()
        fake = generator(torch.randn(len(real), 6, 1, 1))
        fake_loss = criterion(discriminator(fake.detach()), labels.fill_(0))
        fake_loss.backward()
        discriminator_optimizer.step()
        generator.zero_grad()
        generator_loss = criterion(discriminator(fake), labels.fill_(1))
        generator_loss.backward()
        generator_optimizer.step()
        report((real_loss + fake_loss).item())
        report(generator_loss.item())
