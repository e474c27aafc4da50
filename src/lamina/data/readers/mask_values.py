"""Decides what the pixel values of a set of masks mean, from all of them together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from lamina.data.decoding import describe_source
from lamina.data.mask_decoding import COLOR_FLAG, format_key, pack_colors, unpack_color
from lamina.data.masks import IGNORE_INDEX, MaskClass, MaskEncoding
from lamina.data.names import normalize_name
from lamina.data.readers.mask_scan import MaskScan
from lamina.errors import DataError, SettingsError
from lamina.formatting import format_names

type Mode = Literal["index", "color", "threshold"]
type ClassesByKey = dict[int, MaskClass]

_IGNORED_NAMES = {"void", "ignore", "ignored"}
_BINARY_VALUES = ({0, 1}, {0, 255}, {0, 65535})
_MAX_UNNAMED_COLORS = 32
# An antialiased edge has many gray levels, some of them nearly white. Class indices have none there.
_MIN_BLURRED_LEVELS, _NEARLY_WHITE = 12, range(192, 255)
_MAX_UNMATCHED_FRACTION = 0.01


def infer_encoding(
    scans: Sequence[MaskScan], table: Sequence[MaskClass], ignore_index: int | str | None
) -> tuple[MaskEncoding, list[str]]:
    """Returns the encoding, and sentences that state it. `table` is empty if the data has none."""
    mode = _select_mode(scans, table)
    totals: Counter[int] = Counter()
    for scan in scans:
        totals.update(scan.histograms[mode])
    option = None if ignore_index is None else normalize_name(ignore_index).strip()
    ignored_value = int(option) if option and option.removeprefix("-").isdecimal() and len(option) < 10 else None
    is_binary = mode == "threshold" or (any(totals.keys() <= values for values in _BINARY_VALUES) and len(table) < 3)
    ignored_keys = {key for key in totals if key < 0 or (key == ignored_value and mode != "color")}
    if option is None and not is_binary and _is_255_ignored(scans, mode, totals, table):
        ignored_keys.add(255)
    keys = sorted(totals.keys() - ignored_keys)
    color_keys = _get_color_keys(table)
    if color_keys and (mode == "color" or not set(keys) <= {entry.value for entry in table}):
        classes, unmatched_keys = _match_colors(scans, mode, totals, dict(zip(color_keys, table, strict=True)))
    else:
        classes, unmatched_keys = (
            _match_table(scans, mode, keys, table) if table else _name_values(scans, mode, keys),
            [],
        )
    classes = _add_palette_colors(classes, scans) if mode == "index" else classes
    classes |= {key: MaskClass(str(key), key) for key in sorted(ignored_keys - classes.keys())}
    for key, entry in classes.items():
        is_void = entry.name.strip("_ ").lower() in _IGNORED_NAMES and option != "none"
        if is_void or entry.name == option or entry.value == ignored_value:
            ignored_keys.add(key)
    if option not in (None, "none") and ignored_value is None and option not in [x.name for x in classes.values()]:
        names = format_names(entry.name for entry in classes.values())
        raise SettingsError(f"ignore_index={option!r:.80} is neither a pixel value, none, nor one of {names}.")
    kept = {key: entry for key, entry in classes.items() if key not in ignored_keys}
    if len(kept) > IGNORE_INDEX:
        raise DataError(
            f"The masks have {len(kept):,} classes, past the limit of {IGNORE_INDEX}. If their values number the "
            "objects, save one value per class instead."
        )
    indices = dict.fromkeys([*ignored_keys, *unmatched_keys], IGNORE_INDEX) | {key: i for i, key in enumerate(kept)}
    ignored = {key: classes[key] for key in sorted(ignored_keys)}
    sentences = [f"Classes by mask value: {_describe_classes(kept)}."]
    sentences += [f"Neither trained on nor scored: {_describe_classes(ignored)}."] * bool(ignored)
    sentences += ["The masks are blurred, so they are rounded to black and white."] * (mode == "threshold")
    if unmatched_keys:
        unmatched_count = sum(totals[key] for key in unmatched_keys)
        examples = format_names(map(format_key, unmatched_keys), 4)
        sentences.append(
            f"{unmatched_count:,} pixels are ignored, since the class table lacks their colors: {examples}."
        )
    return MaskEncoding(tuple(kept.values()), tuple(ignored.values()), indices, mode, bool(table)), sentences


def _describe_classes(classes: ClassesByKey) -> str:
    pairs = ((format_key(key), entry.name) for key, entry in classes.items())
    return format_names((value if value == name else f"{value}: {name}" for value, name in pairs), 12)


def _get_color_keys(table: Sequence[MaskClass]) -> list[int]:
    has_colors = table and table[0].color
    return pack_colors(np.array([entry.color for entry in table], np.uint8)).tolist() if has_colors else []


def _find_source(scans: Sequence[MaskScan], mode: Mode, key: int) -> str:
    return describe_source(next(scan.source for scan in scans if key in scan.histograms[mode]))


def _is_blurred(scan: MaskScan) -> bool:
    keys = scan.histograms["index" if scan.palette is None else "color"]
    return len(keys) >= _MIN_BLURRED_LEVELS and {0, 255} <= keys.keys() and any(key in keys for key in _NEARLY_WHITE)


def _select_mode(scans: Sequence[MaskScan], table: Sequence[MaskClass]) -> Mode:
    if blurred := next((scan for scan in scans if scan.is_lossy or (len(table) < 3 and _is_blurred(scan))), None):
        has_foreground = any(255 in scan.histograms["threshold"] for scan in scans)
        is_empty = all(scan.histograms["color"].keys() == {0} for scan in scans)
        if len(table) < 3 and (has_foreground or is_empty) and all(scan.is_nearly_binary for scan in scans):
            return "threshold"
        cause = "lossy compression, as in JPEG," if blurred.is_lossy else "interpolation"
        raise DataError(
            f"In {describe_source(blurred.source)}, {cause} has blended the class values. Only black-and-white masks "
            "can be recovered. Export the masks again as PNG, and resize them only by the nearest neighbor."
        )
    pairs = {pair for scan in scans for pair in (scan.palette or {}).items()}
    palette_colors, color_keys = {color for _, color in pairs}, set(_get_color_keys(table))
    other_keys = {key for scan in scans if scan.palette is None for key in scan.histograms["index"]}
    if any(key >= COLOR_FLAG for key in other_keys) or (pairs and palette_colors <= color_keys):
        return "color"
    is_reordered = len(dict(pairs)) < len(pairs) and len(palette_colors) < len(pairs)  # as by a PNG optimizer
    is_gray = all(color < COLOR_FLAG for color in palette_colors) and len(palette_colors) >= len(dict(pairs))
    return "color" if pairs and (is_reordered or (is_gray and not other_keys <= dict(pairs).keys())) else "index"


def _is_255_ignored(
    scans: Sequence[MaskScan], mode: Mode, totals: Mapping[int, int], table: Sequence[MaskClass]
) -> bool:
    """255 marks ignored pixels among class indices, but is a class among gray levels such as 0, 128 and 255."""
    others = {key for key in totals if key != 255}
    if 255 not in totals or 255 in [entry.value for entry in table] or 255 in _get_color_keys(table):
        return False
    has_both = any({1, 255} <= scan.histograms[mode].keys() for scan in scans)
    if others == {0, 1} and len(table) < 3 and not has_both:
        raise DataError(
            f"{_find_source(scans, mode, 1)} has the value 1 and {_find_source(scans, mode, 255)} has 255, and no mask "
            "has both. If both mean the foreground, save all masks alike. Otherwise pass --ignore-index 255, or "
            "--ignore-index none if 255 is a class."
        )
    return others <= {entry.value for entry in table} or max(others, default=0) < min(4 * len(others), 255)


def _name_values(scans: Sequence[MaskScan], mode: Mode, keys: list[int]) -> ClassesByKey:
    if values := next((values for values in _BINARY_VALUES if set(keys) <= values), None):
        return {0: MaskClass("background", 0), max(values): MaskClass("foreground", max(values))}
    if keys[-1] < COLOR_FLAG:
        return {key: MaskClass(str(key), key) for key in keys}
    if len(keys) > _MAX_UNNAMED_COLORS:
        raise DataError(
            f"The masks, such as {_find_source(scans, mode, keys[-1])}, have over {_MAX_UNNAMED_COLORS} colors. List "
            "each class in classes.txt as NAME R G B. If they are not masks, move them out."
        )
    colors = list(map(unpack_color, keys))
    return {key: MaskClass(f"#{bytes(colors[row]).hex()}", row, colors[row]) for row, key in enumerate(keys)}


def _match_table(scans: Sequence[MaskScan], mode: Mode, keys: list[int], table: Sequence[MaskClass]) -> ClassesByKey:
    by_value = {entry.value: entry for entry in table}
    if len(table) == 1 and len(keys) == 2 and keys[0] == 0:  # only the foreground is named
        return _match_table(scans, mode, keys, [MaskClass("background", 0), table[0]._replace(value=1)])
    if not (unknown := [key for key in keys if key not in by_value]):
        return by_value
    is_color = keys[-1] >= COLOR_FLAG
    if list(by_value) == list(range(len(keys))) and (not is_color or (len(keys) == 2 and keys[0] == 0)):
        # Gray levels, or indices from 1, in the order of the names.
        pairs = zip(keys, table, strict=True)
        return {key: x._replace(color=unpack_color(key)) if is_color else x._replace(value=key) for key, x in pairs}
    remedy = "List each class in it as NAME R G B" if is_color else "Name every value from 0, or pass --ignore-index"
    raise DataError(
        f"{_find_source(scans, mode, unknown[-1])} has the value {format_key(unknown[-1])}, but the class table names "
        f"only {_describe_classes(by_value)}. {remedy}."
    )


def _match_colors(
    scans: Sequence[MaskScan], mode: Mode, totals: Counter[int], classes: ClassesByKey
) -> tuple[ClassesByKey, list[int]]:
    """Also returns the colors that the table lacks, most frequent first. A few such pixels, as on edges, are usual."""
    unmatched_keys = [key for key, _ in totals.most_common() if key not in classes]
    if sum(totals[key] for key in unmatched_keys) > _MAX_UNMATCHED_FRACTION * totals.total():
        color = " ".join(map(str, unpack_color(unmatched_keys[0])))
        raise DataError(
            f"{_find_source(scans, mode, unmatched_keys[0])} has the color {color}, which the class table lacks. Add a "
            f"line such as `NAME {color}`, or `void {color}` to ignore those pixels."
        )
    return classes, unmatched_keys


def _add_palette_colors(classes: ClassesByKey, scans: Sequence[MaskScan]) -> ClassesByKey:
    """Predicted masks then look like the user's own. A gray palette would make poor overlays."""
    palette = {index: color for scan in scans for index, color in (scan.palette or {}).items()}
    if not any(color >= COLOR_FLAG for color in palette.values()):
        return classes
    return {key: x._replace(color=unpack_color(palette[key])) if key in palette else x for key, x in classes.items()}
