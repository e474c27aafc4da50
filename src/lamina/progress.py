"""Messages and progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from lamina.formatting import escape_control_characters

_REFRESH_SECONDS = 0.2


def format_duration(seconds: float) -> str:
    """Such as `4.2 s`, `3 min 05 s` or `2 h 10 min`."""
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


class Display:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)

    def print_status(self, *lines: str) -> None:
        for line in lines:
            self._console.print(escape_control_characters(line), soft_wrap=True)

    @contextmanager
    def show_progress(self, title: str) -> Iterator[Callable[..., None]]:
        """Yields `update_progress(done, total, note="")`. The bar is transient, and drawn only in a terminal."""
        columns = TextColumn(title), BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}")
        hidden = self._console.quiet or not (self._console.is_terminal or self._console.is_jupyter)
        progress = Progress(*columns, console=self._console, auto_refresh=False, transient=True, disable=hidden)
        task, last_refresh = progress.add_task(""), 0.0

        def update_progress(done: float, total: float, note: str = "") -> None:
            nonlocal last_refresh
            if time.monotonic() - last_refresh > _REFRESH_SECONDS:
                last_refresh = time.monotonic()
                progress.update(task, completed=done, total=total, description=note, refresh=True)

        if hidden:
            yield update_progress
        else:
            with progress:
                yield update_progress
