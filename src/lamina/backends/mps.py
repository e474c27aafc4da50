"""PyTorch's availability checks for Apple GPUs, so that scripts that call them run unchanged."""


def is_available() -> bool:
    """False: lamina has no back end for Apple GPUs."""
    return False


is_built = is_available
