"""Thumbnails for reports, and the gallery of an audit's suspect labels and duplicates."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lamina.classifier import SuspectLabel
from lamina.data import Audit, DataSet, Preprocessing, Samples, survey
from lamina.data.image_ops import get_image_size, resize_image, to_array
from lamina.errors import DataError
from lamina.graph import Array
from lamina.report.redaction import make_data_redactor

THUMBNAIL_SIZE = 160
_MAX_SUSPECT_COUNT, _MAX_SET_COUNT, _MAX_SET_SIZE = 240, 48, 4


class Figure(NamedTuple):
    thumbnail: str
    """A data URI, or empty if the image is unreadable."""
    path: str
    name: str
    label: str
    split: str


class DuplicateSet(NamedTuple):
    note: str
    figures: list[Figure]
    size: int


class Gallery(NamedTuple):
    """The first suspects and sets of duplicates, and their total counts. `suspect_count` is None without a search."""

    suspects: list[tuple[SuspectLabel, Figure]]
    suspect_count: int | None
    duplicate_sets: list[DuplicateSet]
    set_count: int


def encode_data_uri(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_thumbnail(pixels: Array) -> str:
    """A small image becomes a lossless PNG, and a photo a downscaled JPEG."""
    image = Image.fromarray(pixels)
    if max(image.size) <= THUMBNAIL_SIZE // 2:
        return encode_data_uri(image, "png")
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    return encode_data_uri(image, "jpeg")


def shorten_name(samples: Samples, index: int, name: str) -> str:
    return "/".join(Path(name).parts[-2:]) if isinstance(samples.image(index), Path) else name


def make_gallery(data: DataSet, audit: Audit, suspects: Sequence[SuspectLabel] | None = None) -> Gallery:
    """`audit` and `suspects` are those of `data`."""
    sets = _describe_duplicate_sets(audit)
    shown_sets, shown_suspects = sets[:_MAX_SET_COUNT], (suspects or [])[:_MAX_SUSPECT_COUNT]
    if not shown_sets and not shown_suspects:
        return Gallery([], None if suspects is None else 0, [], 0)
    locations = {
        samples.name(index): (split, index) for split, samples in data.parts.items() for index in range(len(samples))
    }
    redact, statistics = make_data_redactor(data), survey(max(audit.clean.parts.values(), key=len))
    preprocessing = Preprocessing((THUMBNAIL_SIZE, THUMBNAIL_SIZE), statistics.channels, window=statistics.window)

    def make_figure(path: str) -> Figure:
        (split, index), thumbnail = locations[path], ""
        samples = data.parts[split]
        with suppress(DataError):  # the file was removed after the audit
            image = preprocessing.picture(samples.image(index))
            height, width = get_image_size(image)
            scale = min(1, THUMBNAIL_SIZE / max(height, width))
            pixels = to_array(resize_image(image, (max(1, round(height * scale)), max(1, round(width * scale)))))
            thumbnail = encode_thumbnail(preprocessing.to_picture(preprocessing.normalize([pixels])[0]))
        label = data.classes[samples.labels[index]] if samples.target_source is None else ""
        name = shorten_name(samples, index, redact(path))
        return Figure(thumbnail, redact(path), name, label, split if len(data.parts) > 1 else "")

    return Gallery(
        [(suspect, make_figure(suspect.path)) for suspect in shown_suspects],
        None if suspects is None else len(suspects),
        [DuplicateSet(note, list(map(make_figure, names[:_MAX_SET_SIZE])), len(names)) for note, names in shown_sets],
        len(sets),
    )


def _describe_duplicate_sets(audit: Audit) -> list[tuple[str, list[str]]]:
    """Returns a note and the names of each set of duplicates, with conflicts and leaks first."""
    near_names = {name for names in audit.near_duplicates for name in names}
    sets = [("Near duplicates", names) for names in audit.near_duplicates]
    sets += [("Identical", names) for names in audit.duplicates if names[0] not in near_names]
    problems = {
        "with different labels": {name for names in audit.conflicts + audit.near_conflicts for name in names},
        "in different splits": {name for names in audit.leaks for name in names},
    }
    sets.sort(key=lambda entry: [entry[1][0] not in affected for affected in problems.values()])
    return [
        (", ".join([kind, *(text for text, affected in problems.items() if names[0] in affected)]), names)
        for kind, names in sets
    ]
