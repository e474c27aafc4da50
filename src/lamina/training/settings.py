"""The options that a user can request, and settings.json. The field names are the file's keys."""

import difflib
import json
import math
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Self, get_args, get_origin

from lamina.data.intensity import validate_window
from lamina.errors import SettingsError
from lamina.filesystem import atomic_write, expand_user_path

_MAX_FILE_BYTES = 1 << 16
# Placeholders in a settings file for arguments that only Python can pass.
USER_MODULE, USER_DATA = "<module>", "<arrays>"
COMPACT = "compact"
_DURATION = re.compile(r"(?:([\d.]+) ?h)? ?(?:([\d.]+) ?m(?:in)?)? ?(?:([\d.]+) ?s?)?")


def _make_field(help_text: str, minimum: float = 0, maximum: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    return field(default=None, metadata={"help": help_text, "range": (minimum, maximum), "choices": choices})


@dataclass(frozen=True)
class Settings:
    """The options of `train`. None leaves the choice to the recipe; each field's `metadata["help"]` explains it."""

    data: str | None = _make_field("A directory, a file or a data set's name. Default: the embedded digits.")
    task: str | None = _make_field(
        "What the model predicts. Default: inferred from the data.",
        choices=("classification", "multilabel", "regression", "segmentation"),
    )
    model: str | None = _make_field(
        "A name from `lamina models`, `compact`, or a run or model file to continue. Default: chosen from the data."
    )
    pretrained: bool | None = _make_field("Fine-tune ImageNet weights. Default: for photos, where the model has any.")
    weights: str | None = _make_field("A safetensors file of pretrained weights, instead of the download.")
    width: int | None = _make_field("Channels in the first stage of the `compact` model.", 4, 512)
    epochs: int | None = _make_field("Passes over the training images.", 1, 100_000)
    time: float | None = _make_field("A time limit for the whole run, such as 90s, 10m or 1h30m.", 1)
    patience: int | None = _make_field("Stop after this many epochs without a better validation score.", 1)
    seed: int | None = _make_field(
        "Fixes the split, the initial weights and the augmentation. Default: 0.", 0, 2**32 - 1
    )
    batch_size: int | None = _make_field("Images per step, over all ranks.", 2, 65_536)
    optimizer: str | None = _make_field("The optimizer.", choices=("muon", "adamw", "sgd"))
    lr: float | None = _make_field("The peak learning rate.", 1e-12)
    head_lr: float | None = _make_field("The peak learning rate of the last layer.", 1e-12)
    weight_decay: float | None = _make_field("The weight decay.")
    label_smoothing: float | None = _make_field("The fraction of each label that is spread over all classes.", 0, 0.99)
    freeze: str | None = _make_field("Layers not to train: names such as conv1,bn1,layer1, or body, or none.")
    views: int | None = _make_field(
        "Cache the frozen layers' outputs for this many augmented views of each image; 0 for no cache.", 0, 1000
    )
    balance: bool | None = _make_field("Sample every class equally often.")
    class_weights: str | None = _make_field("Weight the loss by class: balanced, or NAME=WEIGHT,... with 1 for others.")
    calibrate: bool | None = _make_field("Calibrate probabilities on held-out images. Default: if there are enough.")
    validation: float | None = _make_field("The fraction to hold out, if the data has no validation split.", 0, 0.9)
    folds: int | None = _make_field("Also cross-validate with this many folds, and pool their scores.", 2, 100)
    fold: int | None = _make_field("With folds: train only the fold of this number, from 1.", 1, 100)
    group_by: str | None = _make_field("Keep groups on one side of the split: folder, a CSV column or a name pattern.")
    device: str | None = _make_field("Where to train: cpu, or cuda or cuda:N for an NVIDIA GPU. Default: cpu.")
    precision: str | None = _make_field(
        "bf16 permits bfloat16 where it is faster, and tf32 permits TF32 on a GPU. Default: fp32.",
        choices=("fp32", "tf32", "bf16"),
    )
    size: int | None = _make_field("The side of the network's input, in pixels.", 1, 4096)
    start_size: int | None = _make_field("Train on smaller images at first, growing from this side.", 1, 4096)
    fit: str | None = _make_field(
        "How images are resized to the input's aspect ratio.", choices=("crop", "pad", "stretch")
    )
    shift: int | None = _make_field("The maximum random translation, in pixels.", 0, 1024)
    crop: float | None = _make_field("The minimum area fraction of a random crop; 1 for no crops.", 0.01, 1)
    flip: bool | None = _make_field("Mirror left and right at random. Default: unless that changes the classes.")
    vertical_flip: bool | None = _make_field("Mirror top and bottom at random, for microscope and aerial images.")
    quarter_turns: bool | None = _make_field("Rotate by right angles at random, for microscope and aerial images.")
    rotation: float | None = _make_field("The maximum random rotation, in degrees.", 0, 180)
    color: float | None = _make_field("The maximum relative change of brightness, contrast and saturation.", 0, 1)
    blur: float | None = _make_field("The probability that an image is blurred.", 0, 1)
    cutout: float | None = _make_field("The side of an erased square, as a fraction of the image's side.", 0, 1)
    mixup: float | None = _make_field("How strongly pairs of images are blended; 0.2 is mild.", 0, 100)
    image_column: str | None = _make_field("The CSV column that holds the image paths. Default: inferred.")
    label_column: tuple[str, ...] | None = _make_field(
        "The CSV column that holds the labels. Repeat for one-hot columns."
    )
    split_column: str | None = _make_field("The CSV column that assigns each row to a split. Default: inferred.")
    ignore_index: str | None = _make_field(
        "The mask value or class that is neither trained on nor scored, or none. Default: 255 and a class named void."
    )
    downscale: int | None = _make_field(
        "For segmentation, the factor by which images are reduced. Default: measured from the masks.", 1, 64
    )
    window: str | None = _make_field(
        "The black and white values of 16-bit or float images: LOW,HIGH. Default: measured."
    )
    invert: bool | None = _make_field(
        "Invert line art on the opposite background. Default: if the model trains on line art."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None:
                if option.name == "time" and isinstance(value, str):
                    value = parse_duration(value)
                elif option.name == "ignore_index" and isinstance(value, Integral) and not isinstance(value, bool):
                    value = str(value)
                elif option.name == "class_weights" and isinstance(value, Mapping):
                    value = ",".join(f"{name}={weight}" for name, weight in value.items())
                elif option.name == "window":
                    value = "{},{}".format(*validate_window(value.split(",") if isinstance(value, str) else value))
                object.__setattr__(self, option.name, _validate_value(option.name, value, option.type, option.metadata))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but a misspelled name is a SettingsError with a suggestion."""
        field_names = [option.name for option in fields(cls)]
        for name in values:
            if name not in field_names:
                matches = difflib.get_close_matches(name[:80], field_names, 1)
                remedy = f"Did you mean {matches[0]!r}?" if matches else f"The settings are: {', '.join(field_names)}."
                raise SettingsError(f"There is no setting {name[:80]!r}. {remedy}")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """The settings that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, defaults: Settings) -> Settings:
        """Returns these settings, with each None replaced by its value in `defaults`."""
        return replace(defaults, **self.to_dict())

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a settings file, or the one in a run directory."""
        path = expand_user_path(path)
        try:
            path = path / "settings.json" if stat.S_ISDIR(path.stat().st_mode) else path
            with path.open("rb") as file:
                text = file.read(_MAX_FILE_BYTES + 1)
            if len(text) > _MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {_MAX_FILE_BYTES // 1024} KiB")
            values = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
            if not isinstance(values, dict):
                raise ValueError('it should hold names and values, as in {"epochs": 5}')
        except (OSError, ValueError, RecursionError) as error:
            raise SettingsError(
                f"Cannot read the settings in {path}: {error}. Give the settings.json of a run, or correct this one."
            ) from None
        return cls.from_dict(values)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes a settings file."""
        with atomic_write(path) as temp_path:
            temp_path.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")


def parse_duration(duration: str) -> float:
    """Reads a duration such as `90`, `90s`, `10m` or `1h30m`."""
    match = _DURATION.fullmatch(duration[:80].strip().lower())
    if match and any(match.groups()):
        with suppress(ValueError):
            return sum(float(count or 0) * unit for count, unit in zip(match.groups(), (3600, 60, 1), strict=True))
    raise SettingsError(f"{duration[:80]!r} is not a length of time. Write it like 90s, 10m or 1h30m.")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name[:80]!r} is given twice")
        values[name] = value
    return values


def _validate_value(name: str, value: Any, annotation: Any, metadata: Mapping[str, Any]) -> Any:
    """Returns `value` as a built-in type. Raises SettingsError if its type or range is invalid."""
    value_type = get_args(annotation)[0]
    if get_origin(value_type) is tuple:
        items = value if isinstance(value, list | tuple) and value else [value]
        return tuple(_validate_value(name, item, get_args(value_type)[0] | None, metadata) for item in items)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "shape", None) == ():
        value = value.item()
    if metadata["choices"] and isinstance(value, str):
        value = value.strip().lower()
    elif isinstance(value, float) and value.is_integer() and value_type is int:
        value = int(value)
    minimum, maximum = metadata["range"]
    if value_type is bool:
        is_valid, expected = isinstance(value, bool), "true or false"
    elif value_type is str:
        is_valid = isinstance(value, str) and value in (metadata["choices"] or [value])
        expected = " or ".join(metadata["choices"]) or "text"
    else:
        is_valid = type(value) in (int, value_type) and minimum <= value <= min(maximum, 1e300)
        expected = "an integer" if value_type is int else "a number"
        expected += f" from {minimum} to {maximum}" if maximum < math.inf else f" of at least {minimum}"
    if not is_valid:
        raise SettingsError(f"The setting {name} cannot be {repr(value)[:80]}. It must be {expected}.")
    return value_type(value)
