"""`lamina train` and `compare`."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lamina.cli.arguments import AsJson
from lamina.cli.output import print_json, print_result
from lamina.errors import SettingsError

# Settings parses durations such as 10m itself, and typer repeats an option only if its type is a list.
_OPTION_TYPES: dict[str, Any] = {"time": str | None, "label_column": list[str] | None}


class _TrainCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Under a launcher, a usage error on any rank reaches all of them, and only rank 0 prints it."""
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as usage_error:
            from lamina.distributed.launcher import get_launched_rank_count, get_process_group

            if get_launched_rank_count() == 1 or not hasattr(usage_error, "format_message"):
                raise
            error = SettingsError(usage_error.format_message())
        process_group = get_process_group()
        with suppress(SettingsError), process_group.propagate_errors():
            raise error
        raise typer.Exit if process_group.is_reported_by_rank_zero(error) else error


def train(
    data: Annotated[
        str | None,
        typer.Argument(metavar="DATA", help="A directory, a file or a data set's name. Default: embedded digits."),
    ] = None,
    *,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. Default: a new one.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on from the run's checkpoint.")] = False,
    settings: Annotated[Path | None, typer.Option(metavar="FILE", help="Replay a run's settings.json.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Train a model and write a run directory.

    Whatever you leave out is chosen to suit the data. Under mpiexec or srun, the ranks train one model together.
    """
    from lamina.distributed.launcher import get_process_group
    from lamina.training import run_training

    process_group = get_process_group()
    try:
        result = run_training(data, out=out, resume=resume, settings=settings, quiet=quiet, **options)
    except BaseException as error:
        if process_group.is_reported_by_rank_zero(error):  # rank 0 prints the message and sets the exit status
            return
        raise
    if process_group.rank:
        return
    if as_json:
        print_json(result.summary)
    else:
        print_result(result)


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="The directories of finished runs.")],
    as_json: AsJson = False,
) -> None:
    """Show the final scores of runs, and the settings that differ."""
    from lamina.training import compare_runs

    comparison = compare_runs(runs)
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_result(comparison)


def _iterate_setting_options() -> Iterator[inspect.Parameter]:
    from lamina.training import Settings

    for setting in fields(Settings):
        if setting.name != "data":
            kind = _OPTION_TYPES.get(setting.name, setting.type)
            option = typer.Option(help=setting.metadata["help"], metavar="|".join(setting.metadata["choices"]) or None)
            yield inspect.Parameter(
                setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
            )


def register_commands(app: typer.Typer, *, with_settings: bool) -> None:
    """Each of training's settings is an option. Listing them loads the library, which other commands can spare."""

    def command(**arguments: Any) -> None:
        train(**arguments)

    *own, _ = inspect.signature(train).parameters.values()
    parameters = [*own, *(_iterate_setting_options() if with_settings else ())]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command("train", cls=_TrainCommand, help=train.__doc__)(command)
    app.command()(compare)
