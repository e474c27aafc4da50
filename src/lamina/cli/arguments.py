"""Arguments and options that several commands take."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from lamina.cli.output import print_status
from lamina.formatting import escape_control_characters

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model file, a run directory, or a name such as resnet50.")
]
Data = Annotated[str, typer.Argument(metavar="DATA", help="A directory, a file, or a data set's name such as mnist.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda|cuda:N", help="Where the network runs.")]
ImageColumn = Annotated[str | None, typer.Option(metavar="TITLE", help="The table's column of image paths.")]
LabelColumns = Annotated[
    list[str] | None, typer.Option(metavar="TITLE", help="The table's column of labels. Repeat it for several.")
]
SplitColumn = Annotated[str | None, typer.Option(metavar="TITLE", help="The table's column that names each split.")]
TaskName = Annotated[
    str | None,
    typer.Option("--task", metavar="NAME", help="classification, multilabel, regression or segmentation."),
]
IgnoreIndex = Annotated[
    str | None, typer.Option(metavar="VALUE", help="The mask value or class that is not scored, or none.")
]
Invert = Annotated[bool, typer.Option(help="Invert line art whose background is the opposite of the training images'.")]
Window = Annotated[
    str | None, typer.Option(metavar="LOW,HIGH", help="The values of 16-bit or float images that are black and white.")
]


if TYPE_CHECKING:
    from lamina.data import DataSet


def open_data_argument(
    data: str | None,
    image_column: str | None,
    label_columns: list[str] | None,
    split_column: str | None,
    **options: Any,
) -> DataSet:
    """Opens the data, and prints to standard error which files, columns and directories it uses.

    `options` go to `open_data`.
    """
    from lamina.data import open_data

    dataset = open_data(
        data, image_column=image_column, label_column=label_columns or None, split_column=split_column, **options
    )
    for sentence in dataset.sources:
        print_status(escape_control_characters(sentence))
    return dataset
