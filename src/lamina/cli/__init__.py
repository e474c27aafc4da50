"""The command line. Each command parses, calls the public API, and prints.

Commands import the library inside their functions, so that `lamina --help` loads neither NumPy nor Rich.
"""

from lamina.cli.app import main

__all__ = ["main"]
