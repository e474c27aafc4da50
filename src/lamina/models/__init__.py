"""Convolutional networks by name, with pretrained weights where they are published."""

from lamina.models.alexnet import AlexNet, ZFNet
from lamina.models.base import Architecture, Network
from lamina.models.convnext import ConvNeXt
from lamina.models.densenet import DenseNet
from lamina.models.googlenet import GoogLeNet
from lamina.models.lenet import MLP, DanNet, LeNet
from lamina.models.mobilenet import EfficientNet, MobileNetV3, MobileNetV4
from lamina.models.registry import architectures, create, describe, is_known, names, pretrained_weights
from lamina.models.resnet import PreActResNet, ResNet, SmallResNet
from lamina.models.torchvision_api import (
    DenseNet121_Weights,
    ResNet18_Weights,
    ResNet34_Weights,
    ResNet50_Weights,
    VGG16_Weights,
    alexnet,
    densenet121,
    googlenet,
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnext50_32x4d,
    vgg11,
    vgg11_bn,
    vgg13,
    vgg13_bn,
    vgg16,
    vgg16_bn,
    vgg19,
    vgg19_bn,
)
from lamina.models.unet import UNet
from lamina.models.vgg import VGG, SmallVGG
from lamina.models.weights import Weights, imagenet_classes

__all__ = [
    "MLP",
    "VGG",
    "AlexNet",
    "Architecture",
    "ConvNeXt",
    "DanNet",
    "DenseNet",
    "DenseNet121_Weights",
    "EfficientNet",
    "GoogLeNet",
    "LeNet",
    "MobileNetV3",
    "MobileNetV4",
    "Network",
    "PreActResNet",
    "ResNet",
    "ResNet18_Weights",
    "ResNet34_Weights",
    "ResNet50_Weights",
    "SmallResNet",
    "SmallVGG",
    "UNet",
    "VGG16_Weights",
    "Weights",
    "ZFNet",
    "alexnet",
    "architectures",
    "create",
    "densenet121",
    "describe",
    "googlenet",
    "imagenet_classes",
    "is_known",
    "names",
    "pretrained_weights",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "vgg11",
    "vgg11_bn",
    "vgg13",
    "vgg13_bn",
    "vgg16",
    "vgg16_bn",
    "vgg19",
    "vgg19_bn",
]
