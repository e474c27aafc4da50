"""The exceptions that lamina raises for invalid input or usage. Each message gives the cause and the remedy."""


class LaminaError(Exception):
    """An error that the caller can correct. The command line prints it without a traceback."""


class ShapeError(LaminaError, ValueError, RuntimeError):
    """Tensor shapes or dtypes that are invalid for an operation. It is also a RuntimeError, as in PyTorch."""


class GradientError(LaminaError, RuntimeError):
    """A gradient that cannot be computed, or an in-place operation that would invalidate one."""


class UnsupportedError(LaminaError, NotImplementedError):
    """An argument or a feature that PyTorch supports and lamina does not."""


class CaptureError(LaminaError, RuntimeError):
    """A module whose forward pass cannot be captured as a static graph."""


class DataError(LaminaError, ValueError):
    """A data set or an image that is missing, corrupt or ambiguous."""


class ModelError(LaminaError, ValueError):
    """A model, weights file or checkpoint that is missing, corrupt or unknown."""


class SettingsError(LaminaError, ValueError):
    """An option with an invalid value, or options that conflict."""


class UnknownModelError(ModelError, SettingsError):
    """An unregistered model name. The command line reports it as a usage error, unlike a missing file."""


class DeviceError(UnsupportedError, SettingsError):
    """A device that lamina does not support or that this machine does not have."""
