"""The options that describe the input and the classes of an ONNX file that lamina did not write."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from lamina.errors import SettingsError

if TYPE_CHECKING:
    from lamina.tasks.predictor import Predictor


def _make_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel="For an ONNX file of another tool")


Classes = Annotated[str | None, _make_option("FILE|A,B|imagenet", "The class names. Default: their indices.")]
Mean = Annotated[str | None, _make_option("R,G,B", "Subtracted from pixels that run from 0 to 1.")]
Std = Annotated[str | None, _make_option("R,G,B", "Divides them next.")]
Size = Annotated[str | None, _make_option("HxW", "The input's size, if the file leaves it free.")]
Fit = Annotated[str | None, _make_option("crop|pad|stretch", "For another aspect ratio. Default: crop.")]
CropFraction = Annotated[float | None, _make_option("F", "The part that the crop keeps. Default: 1.")]
Interpolation = Annotated[str | None, _make_option("NAME", "nearest, bilinear (the default) or bicubic.")]


def _parse_numbers(flag: str, text: str | None, number_type: type, separator: str) -> list[Any] | None:
    try:
        return None if text is None else [number_type(part) for part in text.lower().split(separator)]
    except ValueError:
        raise SettingsError(
            f"{flag} takes one number, or several with {separator!r} between them, not {text!r}."
        ) from None


def load_model_argument(
    model: str,
    device: str,
    classes: str | None,
    mean: str | None,
    std: str | None,
    size: str | None,
    fit: str | None,
    crop_fraction: float | None,
    interpolation: str | None,
) -> Predictor[Any, Any]:
    """Loads any model. The options, each None if absent, are valid only for an ONNX file."""
    from lamina.data.preprocessing import validate_size
    from lamina.tasks.loading import is_onnx_path, load_predictor

    sides = _parse_numbers("--size", size, int, "x")
    options = {
        "classes": classes,
        "mean": _parse_numbers("--mean", mean, float, ","),
        "std": _parse_numbers("--std", std, float, ","),
        "size": sides and validate_size(sides if sides[1:] else sides[0]),
        "fit": fit,
        "crop_fraction": crop_fraction,
        "interpolation": interpolation,
    }
    provided: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not provided:
        return load_predictor(model, device)
    if not is_onnx_path(model):
        raise SettingsError(f"--{next(iter(provided)).replace('_', '-')} applies only to an .onnx file. Leave it out.")
    from lamina.tasks.onnx_import import load_onnx_predictor

    return load_onnx_predictor(model, **provided).to(device)
