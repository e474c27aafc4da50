"""Registers the commands, and converts exceptions to messages and exit statuses."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import lamina
from lamina.cli import analysis, datasets, inference, quantize, train, utilities
from lamina.cli.output import print_status
from lamina.errors import LaminaError, SettingsError
from lamina.formatting import escape_control_characters

FAILED, WRONG_USAGE = 1, 2


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lamina {lamina.__version__}")
        raise typer.Exit


def _run_root_command(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Build, train, look inside and ship convolutional networks, fast, on a CPU.

    Start with `lamina train`, which learns handwritten digits, or `lamina train photos/`.
    """


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
) -> str:
    """A library's warning may quote a file name or a class name."""
    return f"{category.__name__}: {escape_control_characters(message)}\n"


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """All the commands. `arguments` tell whether the options of `train` are needed."""
    app = typer.Typer(
        callback=_run_root_command,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    train.register_commands(app, with_settings="train" in arguments)
    for group in inference, quantize, datasets, analysis, utilities:
        group.register_commands(app)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits with 0 if it is done, 1 if it failed, and 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding
    warnings.formatwarning = _format_warning
    try:
        # Given None, Typer also expands wildcards where the shell does not, on Windows.
        build_app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="lamina")
    except (LaminaError, MemoryError) as error:
        print_status(f"Error: {str(error) or 'Out of memory. Use a smaller batch or smaller images.'}")
        sys.exit(WRONG_USAGE if isinstance(error, SettingsError) else FAILED)
    except OSError as error:
        path = error.filename2 or error.filename  # for a rename, report the target, not the temporary file
        subject = f"Cannot use {path}: " if path else ""
        print_status(f"Error: {subject}{error.strerror or error}. Check the path, its permissions and the free space.")
        sys.exit(FAILED)
