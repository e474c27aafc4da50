"""A Wasserstein GAN with a gradient penalty, through instance and layer normalization."""

import torch
from torch import autograd, nn
from torchvision import datasets, transforms


def compute_gradient_penalty(critic, real, fake):
    fraction = torch.rand(len(real), 1, 1, 1)
    mixed = (fraction * real + (1 - fraction) * fake).requires_grad_(True)
    scores = critic(mixed)
    (gradient,) = autograd.grad(
        outputs=scores,
        inputs=mixed,
        grad_outputs=torch.ones_like(scores),
        create_graph=True,
        retain_graph=True,
        only_inputs=True,
    )
    return ((gradient.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()


def run_program(data_directory, report):
    transform = transforms.Compose([transforms.Resize(16), transforms.ToTensor()])
    digits = torch.utils.data.Subset(datasets.MNIST(data_directory, train=False, transform=transform), range(32))
    generator = nn.Sequential(
        *(nn.Linear(6, 4 * 8 * 8), nn.Unflatten(1, (4, 8, 8)), nn.ReLU(), nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh())
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 4, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(4, 8, 3, 1, 1, bias=False), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(0.2), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 1, bias=False)),
    )
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.0, 0.9))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.0, 0.9))
    for real, _ in torch.utils.data.DataLoader(digits, batch_size=8):
        fake = generator(torch.randn(len(real), 6))
        penalty = compute_gradient_penalty(critic, real.data, fake.data)
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()
        generator_loss = -critic(fake).mean()
        generator_optimizer.zero_grad()
        generator_loss.backward(inputs=list(generator.parameters()))
        generator_optimizer.step()
        for value in penalty, critic_loss, generator_loss:
            report(value.item())
