"""`lamina models` and `compile`."""

from pathlib import Path
from typing import Annotated

import typer

from lamina.cli.arguments import AsJson
from lamina.cli.output import print_json, print_result, print_status
from lamina.formatting import format_table


def list_models(as_json: AsJson = False) -> None:
    """List the networks of the zoo."""
    from lamina import models

    zoo = [
        (entry, [models.pretrained_weights(f"{entry.name}.{tag}") for tag in entry.tags])
        for entry in models.architectures()
    ]
    if as_json:
        fields = ("name", "parameters", "macs", "input_shape", "num_classes", "least_size")
        print_json([
            {field: getattr(entry, field) for field in fields}
            | {"pretrained": [x.name for x in weights], "accuracy": {x.name: x.accuracy for x in weights}}
            for entry, weights in zoo
        ])  # fmt: skip
        return
    rows = [
        (
            entry.name,
            f"{entry.parameters:,}",
            f"{entry.macs / 1e6:,.1f}",
            "x".join(map(str, entry.input_shape)),
            entry.num_classes,
            ", ".join(f"{x.name} {x.accuracy:.1%}" for x in weights),
        )
        for entry, weights in zoo
    ]
    titles = "name", "parameters", "million MACs", "input", "classes", "pretrained, with published ImageNet accuracy"
    print_result(format_table(titles, rows, numeric=range(1, 5)))
    print_status("`lamina train` also takes --model compact, which it builds to suit small images.")
    print_status("For segmentation, `unet` takes any of these networks as its encoder.")


def precompile_kernels(
    folder: Annotated[Path | None, typer.Argument(metavar="FOLDER", help="Default: the kernel cache.")] = None,
) -> None:
    """Compile the kernels now, not on first use.

    To use the kernels in FOLDER, set LAMINA_CACHE to it.
    """
    from lamina.backends.cpu.kernel_cache import compile_kernels

    print_result(f"The kernels are in {compile_kernels(folder)}")


def register_commands(app: typer.Typer) -> None:
    app.command("models")(list_models)
    app.command("compile")(precompile_kernels)
