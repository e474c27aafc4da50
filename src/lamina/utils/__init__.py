"""PyTorch's `utils.data`, `utils.checkpoint` and `utils.tensorboard`, and torchvision's image grids."""

from lamina.utils import checkpoint as checkpoint
from lamina.utils import data
from lamina.utils import tensorboard as tensorboard
from lamina.utils.grids import make_grid, save_image

__all__ = ["data", "make_grid", "save_image"]
