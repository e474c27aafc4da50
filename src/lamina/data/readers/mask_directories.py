"""Reads segmentation data: pairs each image with its mask by stem, and assigns the pair to a split."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lamina.concurrency import map_in_threads
from lamina.data.file_listing import Directory
from lamina.data.mask_decoding import MaskSource
from lamina.data.masks import Mask, MaskClass
from lamina.data.names import map_split_names, normalize_name
from lamina.data.readers.class_table import find_class_table, read_class_table
from lamina.data.readers.directories import find_mask_directories, find_mask_files, is_image_name, strip_mask_affix
from lamina.data.readers.mask_scan import MaskScan, scan_mask
from lamina.data.readers.mask_values import infer_encoding
from lamina.data.samples import SPLIT_NAMES, DataSet, ImageLike, LabeledImages, assemble_dataset
from lamina.errors import DataError
from lamina.formatting import format_names

type Skipped = list[tuple[str, str]]
_STRATUM = "image"
_NNUNET_SPLITS = {"imagesTr": "train", "imagesTs": "test"}


class MaskPair(NamedTuple):
    image: ImageLike
    mask: MaskSource
    group: str | None = None


def read_mask_directories(
    root: Directory, *, ignore_index: int | str | None = None, is_grouped: bool = False
) -> DataSet:
    """Reads `images/` beside `masks/` at any depth below `root`, and masks with a suffix beside their images.

    With `is_grouped`, each image's directories, other than those of images and splits, name its group.
    """
    masks: dict[Path, Path] = {}
    skipped: Skipped = []
    roots = []
    for directory in root.iter_tree():
        if directory.error:
            skipped.append((str(directory.path), directory.error))
        for image_root, images, mask_root, candidates in _iterate_candidates(directory):
            masks |= _pair_files(image_root, images, mask_root, candidates, skipped)
            roots.append([f"{path.relative_to(root.path).as_posix()}/" for path in (image_root, mask_root)])
    if not masks:
        raise DataError(
            f"{root.path} has no image with a mask. Put images/ beside masks/, and give each mask its image's stem. "
            + " ".join(reason for _, reason in skipped[:3])
        )
    accounted = {*masks, *masks.values(), *(Path(path) for path, _ in skipped)}
    for directory in root.iter_tree():
        if unused := [path.name for path in directory.images if path not in accounted]:
            reason = f"Images in {directory.path} have no masks ({len(unused):,}): {format_names(unused, 3)}."
            skipped.append((str(directory.path), reason))
    image_names, mask_names = (format_names(names, 4) for names in zip(*roots, strict=True))
    sources = [f"Images from {image_names}, and their masks from {mask_names}."]
    if table_path := find_class_table(sorted(root.iter_tree(), key=lambda directory: len(directory.path.parts))):
        sources.append(f"Class names from {table_path.relative_to(root.path).as_posix()}.")
    splits = _assign_splits(masks, root.path, is_grouped)
    table = read_class_table(table_path) if table_path else []
    return assemble_mask_dataset(str(root.path), splits, table, ignore_index, skipped, sources)


def _iterate_candidates(parent: Directory) -> Iterator[tuple[Path, list[Path], Path, list[Path]]]:
    """Yields an image directory with its images, and a mask directory with its masks."""
    pairs = list(find_mask_directories(parent))
    for masks, images in pairs:
        # Beside class masks, as in `SegmentationClass`, those in `SegmentationObject` number the instances.
        if "object" in masks.name.lower() and len(pairs) > 1:
            continue
        if other_names := [x.name for x, other in pairs if other is images and "object" not in x.name.lower()][1:]:
            raise DataError(
                f"{masks.path} and {format_names(other_names)} beside it all hold masks for {images.path}. Keep one."
            )
        paths = parent.images if images is parent else list(images.iter_images())
        yield images.path, paths, masks.path, list(masks.iter_images())
    if mask_paths := set(find_mask_files(parent)):
        paths = [path for path in parent.images if path not in mask_paths]
        yield parent.path, paths, parent.path, [path for path in parent.images if path in mask_paths]


def _pair_files(
    image_root: Path, images: list[Path], mask_root: Path, masks: list[Path], skipped: Skipped
) -> dict[Path, Path]:
    """Matches the subdirectory and the stem or, failing that, a stem that only one image has.

    The second applies only to a mask whose subdirectory has no counterpart, since splits may repeat their stems.
    """

    def make_key(path: Path, root: Path, stem: str) -> tuple[str, str]:
        return normalize_name(path.parent.relative_to(root)).casefold(), normalize_name(stem).casefold()

    by_key: defaultdict[tuple[str, str] | str, list[Path]] = defaultdict(list)
    for image in images:
        for key in (full_key := make_key(image, image_root, image.stem)), full_key[1]:
            by_key[key].append(image)
    subdirectories = {key[0] for key in by_key if isinstance(key, tuple)}
    matches: defaultdict[Path, list[Path]] = defaultdict(list)
    for mask in masks:
        stem = strip_mask_affix(mask.stem)
        # `a.jpg.png`, and `a_mask` beside `a_image`, are usual too.
        stems = mask.stem, stem, Path(stem).stem, f"{stem}_image", f"{stem}_img", f"image_{stem}", f"img_{stem}"
        keys = [make_key(mask, mask_root, stem) for stem in stems]
        lookups = keys if keys[0][0] in subdirectories else [stem for _, stem in keys]
        found = next((by_key[key] for key in lookups if key in by_key), [])
        if len(found) == 1:
            matches[found[0]].append(mask)
        else:
            problem = f"matches several images, {format_names(found, 3)}" if found else f"has no image in {image_root}"
            skipped.append((str(mask), f"The mask {mask} {problem}."))
    for image in images:
        if (count := len(matches[image])) != 1:
            names = format_names((mask.name for mask in matches[image]), 3)
            problem = f"several masks, {names}. Merge them" if count else f"no mask in {mask_root}"
            skipped.append((str(image), f"{image} has {problem}."))
    return {image: matches[image][0] for image in images if len(matches[image]) == 1}


def _assign_splits(masks: Mapping[Path, Path], root: Path, is_grouped: bool) -> dict[str, list[MaskPair]]:
    """The deepest directory with a split's name decides. If some images have one, the others are training images."""
    parts = {image: image.parent.relative_to(root).parts for image in masks}
    names = {name for image_parts in parts.values() for name in image_parts}
    split_names = map_split_names(names) | _NNUNET_SPLITS
    splits: defaultdict[str, list[MaskPair]] = defaultdict(list)
    for image, mask in masks.items():
        split = next((split_names[name] for name in reversed(parts[image]) if split_names[name]), None)
        group = "/".join(name for name in parts[image] if not split_names[name] and not is_image_name(name))
        if is_grouped and not group:
            raise DataError(
                f"group_by='folder' needs each image in its group's directory, as in images/GROUP/, but {image} is "
                "not. Move it, or group by a pattern in the file names."
            )
        splits[split or "train"].append(MaskPair(image, mask, group if is_grouped else None))
    return splits


def assemble_mask_dataset(
    name: str,
    splits: Mapping[str, Sequence[MaskPair]],
    table: Sequence[MaskClass] = (),
    ignore_index: int | str | None = None,
    skipped: Sequence[tuple[str, str]] = (),
    sources: Sequence[str] = (),
) -> DataSet:
    """Reads every mask. A pair whose mask is unreadable, or has another size than its image, is skipped by name."""
    pairs = [(split, pair) for split in SPLIT_NAMES for pair in splits.get(split, ())]

    def scan_pair(index: int) -> MaskScan | DataError:
        try:
            return scan_mask(pairs[index][1].image, pairs[index][1].mask)
        except DataError as error:
            return error

    scanned: defaultdict[str, list[tuple[MaskPair, MaskScan]]] = defaultdict(list)
    errors: Skipped = []
    for index, ((split, pair), scan) in enumerate(zip(pairs, map_in_threads(scan_pair, len(pairs)), strict=True)):
        if isinstance(scan, DataError):
            errors.append((f"masks[{index}]" if isinstance(pair.mask, np.ndarray) else str(pair.mask), str(scan)))
        else:
            scanned[split].append((pair, scan))
    if not scanned:
        raise DataError(" ".join([f"{name} has no usable mask.", *(reason for _, reason in errors[:3])]))
    encoding, sentences = infer_encoding([scan for rows in scanned.values() for _, scan in rows], table, ignore_index)
    labeled = {
        split: LabeledImages([x.image for x, _ in rows], [_STRATUM] * len(rows), [x.group for x, _ in rows if x.group])
        for split, rows in scanned.items()
    }
    dataset = assemble_dataset(name, labeled, skipped=[*skipped, *errors], sources=[*sources, *sentences])
    parts: dict[str, Any] = {}
    for split, rows in scanned.items():
        masks = [
            Mask(scan.source, encoding, scan.size, scan.histograms[encoding.mode], scan.content_hash, scan.orientation)
            for _, scan in rows
        ]
        parts[split] = replace(getattr(dataset, split), target_source=np.array(masks, object))
    parts = {x: replace(parts.get(x, getattr(dataset, x)), task="segmentation") for x in SPLIT_NAMES}
    return replace(dataset, **parts)
