"""Small PyTorch networks that together contain the patterns of exported classifiers, segmenters and detectors."""

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    """Blocks of ConvNeXt, MobileNetV3, EfficientNet, ShuffleNet and a GroupNorm ResNet."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.SiLU())
        self.depthwise, self.norm = nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.LayerNorm(16, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.GELU("tanh"))
        self.expand = nn.Sequential(nn.Conv2d(16, 32, 1), nn.Hardswish(), nn.MaxPool2d(3, 2, ceil_mode=True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.Hardsigmoid())
        self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU6(), nn.Mish())
        self.head = nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.BatchNorm2d(32), nn.PReLU(32), nn.AdaptiveAvgPool2d(1))
        self.dropout, self.fc = nn.Dropout(), nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(F.pad(x, (0, 1, 0, 1)))
        x = self.expand(x + self.mlp(self.norm(self.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2))
        left, right = (x * self.gate(x)).chunk(2, 1)
        x = torch.cat([left, self.branch(right)], 1)
        batch_size, channels, height, width = x.shape
        x = x.view(batch_size, 2, channels // 2, height, width).transpose(1, 2).reshape(batch_size, -1, height, width)
        return self.fc(self.dropout(self.head(x).view(batch_size, -1)))


class Segmenter(nn.Module):
    """The decoder of a U-Net, and DeepLab's pooled and dilated branches."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(8))
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.LeakyReLU(0.1))
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1))
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(24, 12, 3, 2, 1)

    def forward(self, x):
        skip = self.encoder(x)
        low = self.down(skip)
        pooled = F.interpolate(self.pooled(low), low.shape[2:], mode="bilinear")
        up = self.up(torch.cat([low, pooled], 1))
        y = F.pixel_shuffle(self.head(torch.cat([skip, up, F.interpolate(low, scale_factor=2)], 1)), 2)
        return F.interpolate(y[..., ::2, ::2], x.shape[2:], mode="bilinear", align_corners=True).softmax(1)


class Detector(nn.Module):
    """A YOLO-style head, with a grid from `arange` and slice assignments."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 21, 4, 4)
        self.register_buffer("anchors", torch.rand(1, 3, 1, 1, 2))

    def forward(self, x):
        features = self.conv(x)
        batch_size, _, height, width = features.shape
        y = features.view(batch_size, 3, 7, height, width).permute(0, 1, 3, 4, 2).sigmoid().clone()
        grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), 2).float()
        y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * 4
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        y = y.reshape(batch_size, -1, 7)
        return y, y[..., 4:].amax(2)
