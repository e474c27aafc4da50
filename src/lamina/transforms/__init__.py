"""Image transforms, with torchvision's names and arguments. `lamina.manual_seed` seeds the random ones."""

from typing import TYPE_CHECKING

from lamina.transforms import functional as functional
from lamina.transforms.base import Compose as Compose
from lamina.transforms.base import Lambda as Lambda
from lamina.transforms.base import RandomApply as RandomApply
from lamina.transforms.base import RandomChoice as RandomChoice
from lamina.transforms.color import ColorJitter as ColorJitter
from lamina.transforms.color import GaussianBlur as GaussianBlur
from lamina.transforms.color import Grayscale as Grayscale
from lamina.transforms.color import RandomErasing as RandomErasing
from lamina.transforms.color import RandomGrayscale as RandomGrayscale
from lamina.transforms.color import RandomInvert as RandomInvert
from lamina.transforms.conversion import ConvertImageDtype as ConvertImageDtype
from lamina.transforms.conversion import Normalize as Normalize
from lamina.transforms.conversion import PILToTensor as PILToTensor
from lamina.transforms.conversion import ToDtype as ToDtype
from lamina.transforms.conversion import ToImage as ToImage
from lamina.transforms.conversion import ToPILImage as ToPILImage
from lamina.transforms.conversion import ToTensor as ToTensor
from lamina.transforms.geometry import CenterCrop as CenterCrop
from lamina.transforms.geometry import InterpolationMode as InterpolationMode
from lamina.transforms.geometry import Pad as Pad
from lamina.transforms.geometry import RandomAffine as RandomAffine
from lamina.transforms.geometry import RandomCrop as RandomCrop
from lamina.transforms.geometry import RandomHorizontalFlip as RandomHorizontalFlip
from lamina.transforms.geometry import RandomResizedCrop as RandomResizedCrop
from lamina.transforms.geometry import RandomRotation as RandomRotation
from lamina.transforms.geometry import RandomVerticalFlip as RandomVerticalFlip
from lamina.transforms.geometry import Resize as Resize
from lamina.transforms.policies import RandAugment as RandAugment
from lamina.transforms.policies import TrivialAugmentWide as TrivialAugmentWide

if not TYPE_CHECKING:  # type checkers read the imports, and cannot evaluate this
    __all__ = [name for name, value in globals().items() if callable(value)]
    __all__ += ["functional"]
