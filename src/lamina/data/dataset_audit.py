"""Finds unreadable files, duplicates, leaks across splits, conflicting labels, and masks that were read as a class."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from lamina.concurrency import ProgressCallback
from lamina.data.decoding import decode_image
from lamina.data.fingerprints import ImageScan, scan_images
from lamina.data.image_ops import to_array
from lamina.data.masks import count_class_images, has_masks
from lamina.data.near_duplicates import cluster_near_duplicates
from lamina.data.readers.label_values import make_task_error
from lamina.data.samples import Array, DataSet, Samples
from lamina.formatting import format_names

_MIN_PAIR_COUNT, _SAMPLE_COUNT = 3, 12
_MAX_MASK_VALUES, _MIN_PHOTO_VALUES = 24, 64
_MIN_DECODED_SIDE, _JPEG_NOISE = 512, 32


@dataclass(frozen=True)
class Audit:
    """The problems of a data set, and the data set without them."""

    clean: DataSet
    """Without unreadable files, and without validation or test images that leak or have conflicting labels."""
    classes: dict[str, int]
    """The readable images of each class, over all splits. For other tasks, those that have each tag or target."""
    parts: dict[str, int]
    skipped: list[dict[str, str]]
    """`{"path", "error"}` for each file, directory or row that was left out."""
    duplicates: list[list[str]]
    """Sets of images with the same pixels."""
    leaks: list[list[str]]
    """The sets of exact or near duplicates that lie in more than one split."""
    conflicts: list[list[str]]
    """The exact duplicates that have more than one label."""
    shared_groups: list[str]
    """The groups that lie in more than one split."""
    near_duplicates: list[list[str]] = field(default_factory=list)
    """Sets of resized, recompressed or mirrored copies of one image."""
    near_conflicts: list[list[str]] = field(default_factory=list)
    """The near duplicates that have more than one label. The difference may define the classes, as blur can."""
    task: str = "classification"

    def to_dict(self) -> dict[str, Any]:
        """Every field but `clean`, the data set's `sources`, and one string per finding, ready for JSON."""
        record = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "clean"}
        findings = [f"{title}: {entry}" for title, entries in self._group_findings(None).items() for entry in entries]
        return record | {"sources": list(self.clean.sources), "findings": findings}

    def format_findings(self, max_examples: int | None = 5) -> list[str]:
        """Returns the findings as lines of text, with at most `max_examples` of each kind."""
        lines = []
        for title, examples in self._group_findings(max_examples).items():
            if examples:
                shown = examples[:max_examples]
                lines += [f"{title}: {len(examples)}", *(f"  {example}" for example in shown)]
                lines += [f"  and {len(examples) - len(shown)} more"] * (0 < len(shown) < len(examples))
        return lines

    def _group_findings(self, max_name_count: int | None) -> dict[str, list[str]]:
        originals = {name: copies[0] for copies in self.duplicates for name in copies}

        def format_set(copies: list[str]) -> str:
            shown = copies if max_name_count is None else copies[: max(max_name_count, 2)]
            text = shown[0]
            for previous, name in pairwise(shown):
                text += f" {'=' if originals.get(previous, previous) == originals.get(name, name) else '~'} {name}"
            text += f" and {len(copies) - len(shown)} more" if len(shown) < len(copies) else ""
            return text + (" (near duplicates)" if len({originals.get(name, name) for name in copies}) > 1 else "")

        reported = {name for copies in self.leaks + self.conflicts + self.near_conflicts for name in copies}

        def format_unreported(sets: list[list[str]]) -> list[str]:
            return [format_set(copies) for copies in sets if not reported.issuperset(copies)]

        training_counts = _count_targets(self.clean.train) if "train" in self.parts else self.classes
        has_one_class = self.task == "classification" and len(self.classes) < 2
        return {
            "Skipped": [entry["error"] for entry in self.skipped],
            "In more than one part, so not scored": list(map(format_set, self.leaks)),
            "Under more than one label, so not scored": list(map(format_set, self.conflicts)),
            "Near duplicates under more than one label": list(map(format_set, self.near_conflicts)),
            "Repeated": format_unreported(self.duplicates),
            "Resized, recompressed or mirrored copies": format_unreported(self.near_duplicates),
            "Groups in more than one part, so not scored": self.shared_groups,
            "Classes without training images": [name for name, count in training_counts.items() if not count],
            "Too few classes to train on": list(self.classes) if has_one_class else [],
        }


def audit(data: DataSet, progress: ProgressCallback | None = None) -> Audit:
    """Reads every image, and changes no file. Raises DataError if a class consists of segmentation masks."""
    splits = data.parts
    scan = scan_images(list(splits.values()), progress)
    lengths = [len(samples) for samples in splits.values()]
    split_names = np.repeat(list(splits), lengths)
    labels, task = encode_targets(list(splits.values()) or [data.train]), data.evaluation_split.task
    if task == "classification":
        _check_no_mask_class(scan, labels, data.classes)
    is_readable = np.ones(len(labels), bool)
    is_readable[list(scan.errors)] = False

    exact_roots, roots = _cluster_images(scan, labels, is_readable)
    has_conflict = _has_mismatch(exact_roots, labels)
    is_near_duplicate = _has_mismatch(roots, exact_roots)
    # A root is the first image of its cluster, so it lies in the first of the cluster's splits.
    is_kept = is_readable & (split_names == split_names[roots]) & ((split_names == "train") | ~has_conflict)

    def divide_by_split(values: Array) -> dict[str, Array]:
        return dict(zip(splits, np.split(values, np.cumsum(lengths)[:-1]), strict=False))

    def list_sets(set_ids: Array, mask: Array) -> list[list[str]]:
        sets: dict[int, list[str]] = {}
        for index in np.flatnonzero(mask).tolist():
            sets.setdefault(set_ids[index], []).append(scan.get_name(index))
        return list(sets.values())

    kept_masks = divide_by_split(is_kept)
    shared_groups = _drop_shared_groups(splits, kept_masks)
    indices, is_repeated = divide_by_split(np.arange(len(labels))), _has_mismatch(roots, np.arange(len(labels)))
    columns = {"repeated": is_repeated, "clusters": roots, "fingerprints": scan.fingerprints}
    clean: dict[str, Any] = {}
    for name, samples in splits.items():
        split_columns: dict[str, Any] = {column: values[indices[name]] for column, values in columns.items()}
        clean[name] = replace(samples, **split_columns).take(kept_masks[name])
    skipped = [*data.skipped, *((scan.get_name(index), error) for index, error in sorted(scan.errors.items()))]
    class_counts = Counter[str]()
    for name, mask in divide_by_split(is_readable).items():
        class_counts.update(_count_targets(splits[name].take(mask)))
    return Audit(
        clean=replace(data, skipped=tuple(skipped), **clean),
        classes=dict(class_counts),
        parts={name: int(mask.sum()) for name, mask in divide_by_split(is_readable).items()},
        skipped=[{"path": path, "error": error} for path, error in skipped],
        duplicates=list_sets(exact_roots, _has_mismatch(exact_roots, np.arange(len(labels)))),
        leaks=list_sets(roots, _has_mismatch(roots, split_names)),
        conflicts=list_sets(exact_roots, has_conflict),
        shared_groups=shared_groups,
        near_duplicates=list_sets(roots, is_near_duplicate),
        near_conflicts=list_sets(roots, is_near_duplicate & _has_mismatch(roots, labels)),
        task=task,
    )


def encode_targets(splits: Sequence[Samples]) -> Array:
    """Returns an integer for each image of `splits`, equal for equal labels or targets. All masks count as equal."""
    if splits[0].target_source is None or has_masks(splits[0]):
        return np.concatenate([samples.labels for samples in splits])
    targets = np.nan_to_num(np.concatenate([samples.targets for samples in splits]), nan=np.inf)
    return np.unique(targets, axis=0, return_inverse=True)[1].ravel()


def _count_targets(samples: Samples) -> dict[str, int]:
    """Returns the number of images with each class, each tag, or a value for each numeric target."""
    if samples.target_source is None:
        return samples.counts()
    if has_masks(samples):
        return count_class_images(samples) if samples else {}
    is_present = samples.targets > 0 if samples.task == "multilabel" else ~np.isnan(samples.targets)
    return dict(zip(samples.target_names, is_present.sum(0).tolist(), strict=False))


def _cluster_images(scan: ImageScan, labels: Array, is_readable: Array) -> tuple[Array, Array]:
    """Returns for each image the index of the first with the same pixels, and of the first exact or near duplicate."""
    exact_roots, roots = np.arange(len(labels)), np.arange(len(labels))
    readable = np.flatnonzero(is_readable)
    _, first_positions, inverse = np.unique(scan.pixel_hashes[readable], return_index=True, return_inverse=True)
    exact_roots[readable] = readable[first_positions][inverse]
    distinct = np.sort(readable[first_positions])
    near_roots = cluster_near_duplicates(
        scan.thumbnails[distinct], labels[distinct], lambda position: scan.get_image(distinct[position])
    )
    roots[distinct] = distinct[near_roots]
    return exact_roots, roots[exact_roots]


def _has_mismatch(roots: Array, values: Array) -> Array:
    """Returns a mask of the images whose cluster contains more than one of `values`."""
    return np.isin(roots, roots[values != values[roots]])


def _drop_shared_groups(splits: dict[str, Samples], kept_masks: dict[str, Array]) -> list[str]:
    """Clears `kept_masks` for each group outside the first split that has it. Returns those groups."""
    seen: set[str] = set()
    shared: set[str] = set()
    for name, samples in splits.items():
        if samples.groups is not None:
            groups = samples.groups.tolist()
            kept_masks[name] &= np.array([group not in seen for group in groups])
            shared |= seen.intersection(groups)
            seen.update(groups)
    return sorted(shared)


def _check_no_mask_class(scan: ImageScan, labels: Array, classes: Sequence[str]) -> None:
    """Raises DataError if one class has photos, and others have masks with the same file stems and widths."""
    if any(isinstance(samples.source, np.ndarray) for samples in scan.splits):
        return
    matches: defaultdict[tuple[str, int], dict[int, int]] = defaultdict(dict)
    for index, (label, width) in enumerate(zip(labels.tolist(), scan.sizes[:, 1].tolist(), strict=True)):
        if index not in scan.errors and isinstance(path := scan.get_image(index), str | os.PathLike):
            matches[os.path.splitext(os.path.basename(path))[0], width][label] = index  # noqa: PTH119, PTH122
    stems: defaultdict[tuple[int, ...], dict[str, dict[int, int]]] = defaultdict(dict)
    for (stem, _), indices in matches.items():
        if len(indices) > 1:
            stems[tuple(sorted(indices))][stem] = indices
    # Each split or sequence may repeat the same stems, so a class's size is its number of distinct ones.
    class_sizes = np.bincount([label for indices in matches.values() for label in indices])
    for group, members in stems.items():
        if len(members) < _MIN_PAIR_COUNT or 2 * len(members) <= class_sizes[list(group)].min():
            continue
        sampled = list(members.values())[:: -(-len(members) // _SAMPLE_COUNT)]
        is_counter = all(int(re.sub(r"\D", "", stem) or 0) <= 2 * len(labels) for stem in members)
        kinds = (_classify_images([_read_values(scan, row[label]) for row in sampled], is_counter) for label in group)
        photo_class, mask_classes = None, []
        for label, kind in zip(group, kinds, strict=True):
            if kind == "mask":
                mask_classes.append(classes[label])
            elif kind == "photo" and photo_class is None:
                photo_class = classes[label]
            else:
                break
        if photo_class is not None and len(mask_classes) == len(group) - 1:
            raise make_task_error(
                f"The files of {format_names(mask_classes)} look like masks for those of "
                f"{format_names([photo_class])}, with the same names and widths",
                "segmentation",
                "If they are a class, rename its files so that the names differ. Otherwise move the masks out",
            )


def _read_values(scan: ImageScan, index: int) -> Array:
    """Returns one number per pixel, the same for equal colors. A black-and-white JPEG loses its codec noise."""
    pixels = to_array(decode_image(scan.get_image(index), _MIN_DECODED_SIDE))
    is_jpeg = scan.get_name(index).lower().endswith((".jpg", ".jpeg"))
    if is_jpeg and np.mean(np.minimum(pixels, 255 - pixels) > _JPEG_NOISE) < 0.02:
        pixels = pixels > 127
    return np.asarray((pixels * 257.0 ** np.arange(pixels.shape[2])).sum(axis=2))


def _classify_images(images: Sequence[Array], is_counter: bool) -> Literal["photo", "mask"] | None:
    """`is_counter` says that the file stems may match by chance. Thin strokes, as in scans, are then no masks."""
    histograms = [np.unique(image, return_counts=True)[1] for image in images]
    if max(map(len, histograms)) > _MAX_MASK_VALUES:
        return "photo" if np.median(list(map(len, histograms))) >= _MIN_PHOTO_VALUES else None
    is_solid = []
    for image, counts in zip(images, histograms, strict=True):
        if edge_length := np.count_nonzero(np.diff(image, axis=0)) + np.count_nonzero(np.diff(image, axis=1)):
            half_thickness = (image.size - counts.max()) / edge_length
            is_solid.append(edge_length <= sum(image.shape) or half_thickness >= max(1, min(image.shape) / 50))
    return "mask" if is_solid and (not is_counter or 2 * sum(is_solid) > len(is_solid)) else None
