"""Back ends plan and run programs. `reference` is plain NumPy; `cpu` is the fast one; `xla` drives GPUs."""

from lamina.backends import cuda as cuda
from lamina.backends import cudnn as cudnn
from lamina.backends import mps as mps
