"""The same transforms under torchvision's newer import path. They take images and masks, but no boxes."""

from lamina.transforms import *  # noqa: F403
