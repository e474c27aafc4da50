"""Mixed precision on a GPU. Without one, both classes are disabled, as in PyTorch."""

from typing import Any

import lamina.amp as amp


class autocast(amp.autocast):
    """The same as `lamina.autocast("cuda")`."""

    def __init__(self, enabled: bool = True, dtype: Any = None) -> None:
        super().__init__("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    """The same as `lamina.amp.GradScaler("cuda")`."""

    def __init__(self, *, enabled: bool = True) -> None:
        super().__init__("cuda", enabled)
