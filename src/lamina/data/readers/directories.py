"""Reads a directory per class, and detects directories that hold masks, shards or unrecognized splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from lamina.data.file_listing import Directory
from lamina.data.names import (
    find_affixed_names,
    find_spelling_conflict,
    find_split_name,
    map_split_names,
    normalize_name,
    parse_split_name,
    partition_split_affix,
    split_words,
)
from lamina.data.readers.csv_table import GROUP_WORDS
from lamina.data.readers.label_values import UNLABELED_NAMES
from lamina.data.samples import SPLIT_NAMES, DataSet, LabeledImages, assemble_dataset
from lamina.errors import DataError
from lamina.formatting import format_names

type ClassDirectories = list[tuple[str, Directory]]
_SPLIT_AFFIX = r"(train(ing)?|val(id(ation)?)?|test(ing)?)?"
_IMAGE_NAME = re.compile(rf"{_SPLIT_AFFIX}(all|raw|jpeg|png|left)?(images?|imgs?)(bit|dir|tr|ts)?{_SPLIT_AFFIX}")
_MASK_NAME = re.compile(
    rf"{_SPLIT_AFFIX}(masks?|segs?|segmentations?|segmentationmasks?|annot|annotations?|ann|labels?|gt|groundtruths?|trimaps?)"
    rf"(class|object|fine|coarse|dir|tr|ts)?{_SPLIT_AFFIX}"
)
_MASK_STEM = re.compile(r"(.+?)[ _.-](mask|seg|segmentation|gt|label)([ _-]?\d+)?|(?:mask|seg)[ _-](.+)", re.IGNORECASE)
_SHARD_NAME = re.compile(
    r"(.*[\W_])?(part|shard|batch|chunk|fold|split|set|subset|images?|imgs?|data|dataset|vol|volume|disk|archive)"
    r"([\W_]*\d+([\W_]*of[\W_]*\d+)?|[\W_]+[a-z])",
    re.IGNORECASE,
)
_GROUP_NAME = re.compile(rf"({'|'.join(sorted(GROUP_WORDS))})(?![a-z]{{2}}).+|(p|pt|sub)[ _-]?\d+")
_CONTENT_TYPE_NAME = re.compile(
    r"(chart|diagram|table|text|figure|drawing|document|graph|plot|formula|equation|screenshot|sketch|logo|icon)(e?s)?"
)
_EXTRA_SPLIT_NAMES = {"extra", "additional", "pred", "predict", "prediction", "inference", "unseen", "reserve"}


class LayoutError(DataError):
    """Directories that hold images but do not label them. A table beside them may."""


class MasksError(DataError):
    """Directories that hold segmentation masks. A table beside them may still give classes."""


def read_class_directories(root: Directory, data_directory: Path, *, is_grouped: bool) -> DataSet | None:
    """Reads `root/class`, `root/split/class` or `root/class/split`. None where the directories give no labels.

    `sources` gives paths relative to `data_directory`. With `is_grouped`, the level below the classes is the groups.
    """
    _check_no_masks(root)
    layout = _find_affixed_layout(root, is_grouped=is_grouped)
    sources = [
        f"{split.capitalize()} classes from the directories {format_names(child.name for _, child in directories)}."
        for split, directories in layout.items()
    ]
    parents = {} if layout else _find_split_directories(root)
    for split, parent in sorted(parents.items(), key=lambda item: SPLIT_NAMES.index(item[0])):
        children = _get_labeled_children(parent)
        if split != "train" and len(children) == 1 and is_image_name(children[0].name):
            continue  # `test/images` has no labels.
        location = parent.path.relative_to(data_directory)
        has_inner_splits = parent is root and _has_inner_splits(children, is_grouped=is_grouped)
        _check_class_directories(parent, children, is_grouped=is_grouped or has_inner_splits)
        for child in children:
            name = normalize_name(child.name).strip() or child.name
            if name != normalize_name(child.name):
                sources.append(f"The directory {child.name!r} is the class {name!r}.")
            for directory in child.image_children if has_inner_splits else [child]:
                layout[str(parse_split_name(directory.name)) if has_inner_splits else split].append((name, directory))
        pattern = (location / "CLASS" / ("SPLIT" if has_inner_splits else "")).as_posix()
        prefix = "Classes" if parent is root else f"{split.capitalize()} classes"
        sources.append(f"{prefix} from the directories {pattern}/: {format_names(child.name for child in children)}.")
    if not layout:
        return None
    paths = {name: directory.path for directories in layout.values() for name, directory in directories}
    if conflict := find_spelling_conflict(paths):
        first, second = conflict
        raise DataError(
            f"The classes {first!r} ({paths[first]}) and {second!r} ({paths[second]}) differ only in case, spaces or a "
            "period. Use one spelling, or give them distinct names."
        )
    splits = {split: _read_split(directories, is_grouped=is_grouped) for split, directories in layout.items()}
    return assemble_dataset(str(root.path), splits, sources=sources)


def _get_labeled_children(parent: Directory) -> list[Directory]:
    return [child for child in parent.image_children if child.name.strip("_ ").lower() not in UNLABELED_NAMES]


def _find_affixed_layout(root: Directory, *, is_grouped: bool) -> defaultdict[str, ClassDirectories]:
    """Reads `train_cats/`, `train_dogs/`, `test_cats/`. The result is empty for any other layout."""
    children = _get_labeled_children(root)
    layout: defaultdict[str, ClassDirectories] = defaultdict(list)
    if not find_affixed_names([child.name for child in children]):
        return layout
    pairs = [partition_split_affix(normalize_name(child.name)) for child in children]
    splits = map_split_names(affix for affix, _ in pairs)
    stems = {stem for _, stem in pairs}
    if (
        len(stems) > 1
        and all(splits.values())
        and stems == {stem for affix, stem in pairs if splits[affix] == "train"}
        and (is_grouped or not any(child.image_children for child in children))
        # `trainA` and `train_1` may be shards of one split.
        and all(len(stem) > 1 and not stem.isdecimal() and not find_split_name(stem) for stem in stems)
        and not _find_shard_names(list(stems))
    ):
        for child, (affix, stem) in zip(children, pairs, strict=True):
            layout[str(splits[affix])].append((stem, child))
    return layout


def _find_split_directories(root: Directory) -> dict[str, Directory]:
    """For each split, the directory that holds its classes. A class may itself be called `train`."""
    children = _get_labeled_children(root)
    splits = map_split_names(child.name for child in children)
    named = [(split, child) for child in children if (split := splits[child.name])]
    nested = [(split, child) for split, child in named if _get_labeled_children(child)]
    others = [child for child in children if not splits[child.name]]
    parents = {split: _skip_wrapper(child) for split, child in nested}
    if not others and not nested:  # Splits without classes, or classes such as `steam train` and `toy train`.
        are_splits = len(dict(named)) == len(named) or all(parse_split_name(child.name) for child in children)
        return {} if are_splits else {"train": root}
    if others and len(parents) < 2 and ("train" not in parents or parents["train"].images):
        return {"train": root}
    if (
        len(parents) < len(nested)
        or (len(parents) == 1 and any(child.image_children for child in others))
        or ("train" not in parents and list(splits.values()).count("train") > 1)
    ):
        raise LayoutError(
            f"It is unclear whether {format_names(splits)} in {root.path} are classes or splits, and which. "
            "Keep one directory each of train, val and test there, with a directory per class inside."
        )
    return parents


def _skip_wrapper(directory: Directory) -> Directory:
    """Unzipping `train.zip` often gives `train/train/` or `train/images/`."""
    match directory.image_children:
        case [child] if (child.name == directory.name or is_image_name(child.name)) and child.image_children:
            return child
    return directory


def _has_inner_splits(children: Sequence[Directory], *, is_grouped: bool) -> bool:
    """Whether the layout is `cat/train`, `cat/test`, `dog/train`."""
    inner = [directory for child in children for directory in child.image_children]
    splits = [parse_split_name(directory.name) for directory in inner]
    if "train" not in splits or not {"validation", "test"} & {*splits}:
        return False
    has_extra_level = not is_grouped and any(directory.image_children for directory in inner)
    if all(splits) and not has_extra_level and not any(child.images for child in children):
        return True
    example = next(directory for directory, split in zip(inner, splits, strict=True) if split)
    raise LayoutError(
        f"{example.path} is named like a split, but it is unclear which level holds the classes. Pass the path of the "
        "directory that holds train, val and test, with a directory for each class inside them."
    )


def _read_split(directories: ClassDirectories, *, is_grouped: bool) -> LabeledImages:
    paths: list[Path] = []
    labels: list[str] = []
    groups: list[str] = []
    for name, directory in directories:
        if is_grouped and directory.images:
            raise DataError(
                f"group_by='folder' needs each image in a directory within its class, as in {directory.path}/group/, "
                f"but {directory.images[0]} is not. Move it, or group by a pattern in the file names."
            )
        paths += directory.iter_images()
        labels += [name] * (len(paths) - len(labels))
        if is_grouped:
            groups += [child.name for child in directory.image_children for _ in child.iter_images()]
    return LabeledImages(paths, labels, groups or None)


def is_image_name(name: str) -> bool:
    """Whether a directory's name says only that it holds images, as `JPEGImages` and `train_images` do."""
    return bool(_IMAGE_NAME.fullmatch("".join(split_words(name))))


def is_mask_name(name: str) -> bool:
    """Whether a directory's name says only that it holds masks. `with_mask` does not."""
    return bool(_MASK_NAME.fullmatch("".join(split_words(name))))


def _find_shard_names(names: Sequence[str]) -> list[str]:
    """Returns the sibling directory names that denote shards or image containers instead of classes."""
    shards = [name for name in names if _SHARD_NAME.fullmatch(name)]
    if 2 * len(shards) > len(names):
        return shards
    containers = [name for name in names if is_image_name(name)]
    if len(containers) == 1 and (name := containers[0].lower()) in ("image", "images"):
        # In a document data set, `image` is a class like `chart` and `table`.
        has_content_types = any(_CONTENT_TYPE_NAME.fullmatch(sibling.lower()) for sibling in names)
        if has_content_types or (name == "image" and len(names) > 2):
            return []
    return containers


def _check_no_masks(root: Directory) -> None:
    """Raises if any directory below `root` has both images and their segmentation masks."""
    for directory in root.iter_tree():
        if evidence := _describe_masks(directory):
            raise MasksError(
                f"{evidence}: this is segmentation data. To classify the images, move the masks out or add a labels "
                "CSV. If they are a class, rename it."
            )


def _collect_stems(directory: Directory) -> set[str]:
    return {strip_mask_affix(path.stem) for path in directory.iter_images()}


def strip_mask_affix(stem: str) -> str:
    return match[1] or match[4] if (match := _MASK_STEM.fullmatch(stem)) else stem


def _describe_masks(directory: Directory) -> str | None:
    for masks, images in find_mask_directories(directory):
        return f"{masks.path} holds masks for the images in {images.path}"
    return next((f"{path} is a mask for the image beside it" for path in find_mask_files(directory)), None)


def find_mask_directories(parent: Directory) -> Iterator[tuple[Directory, Directory]]:
    """Yields each child of `parent` that holds masks, with the sibling, or `parent`, that holds their images."""
    for masks in parent.image_children:
        is_exact = is_mask_name(masks.name)
        if not is_exact and not {"mask", "masks", "segmentations"} & set(split_words(masks.name)):
            continue
        siblings = [child for child in parent.image_children if "mask" not in child.name.lower() and child is not masks]
        image_directories = [child for child in siblings if is_image_name(child.name)]
        # `seg_test` and `Ann` are no evidence by themselves.
        if not image_directories and is_exact and not {"seg", "ann"} & set(split_words(masks.name)):
            # Classes such as `masks`, `hats` and `gloves` may all number their files alike.
            stems = _collect_stems(masks)
            image_directories = [child for child in siblings if 2 * len(stems & _collect_stems(child)) > len(stems)]
            image_directories = _select_same_split(image_directories, masks)
            image_directories = image_directories if len(image_directories) == 1 else []
            if 2 * len(stems & {path.stem for path in parent.images}) > len(stems):
                image_directories = [parent]
        if image_directories:
            yield masks, _select_same_split(image_directories, masks)[0]


def _select_same_split(candidates: list[Directory], masks: Directory) -> list[Directory]:
    """Prefers `train_images` for `train_masks`, and `imagesTr` for `labelsTr`."""

    def find_split(name: str) -> str | None:
        return find_split_name(partition_split_affix(name)[0]) or (name[-2:] if name.endswith(("Tr", "Ts")) else None)

    return [child for child in candidates if find_split(child.name) == find_split(masks.name)] or candidates


def find_mask_files(directory: Directory) -> list[Path]:
    """Returns the files such as `a_mask.png` if their images, such as `a.jpg`, are beside them."""
    stems = {path.stem for path in directory.images}
    bases = {path: base for path in directory.images if (base := strip_mask_affix(path.stem)) != path.stem}
    # One such pair among many images may be a coincidence.
    return list(bases) if 10 * sum(base in stems for base in bases.values()) > len(stems) else []


def _fold_names(directories: Sequence[Directory]) -> set[str]:
    return {normalize_name(directory.name).casefold() for directory in directories}


def _check_class_directories(parent: Directory, children: Sequence[Directory], *, is_grouped: bool) -> None:
    """Raises unless `children` can only be classes. `is_grouped` says that their subdirectories are groups."""
    names = [child.name for child in children]
    subject = f"{format_names(names)} in {parent.path}"
    if shards := _find_shard_names(names):
        raise LayoutError(
            f"In {parent.path}, {format_names(shards)} may be shards or image containers instead of classes. Put a "
            "labels CSV beside them, or move the images into one directory per class. If they are classes, rename them."
        )
    split_counts = Counter(map(find_split_name, names))
    has_only_splits = None not in split_counts and 1 < len(split_counts) < len(names)
    if affixed := names if has_only_splits else find_affixed_names(names):
        raise LayoutError(
            f"The directories {format_names(affixed)} in {parent.path} are either classes or splits. If they are "
            "splits, arrange them as train/CLASS and test/CLASS, or add a labels CSV. Otherwise rename them."
        )
    splits = {parse_split_name(name) for name in names} - {None}
    other_names = {name.lower() for name in names if not parse_split_name(name)}
    if len(splits) > 2 or (splits and other_names and other_names <= _EXTRA_SPLIT_NAMES):
        raise LayoutError(
            f"The directories {subject} are named like splits, but hold no class directories. Put a labels CSV beside "
            "them, or a directory for each class inside them. If they are classes, rename them."
        )
    if is_grouped:
        return
    child_names = {child: _fold_names(child.image_children) for child in children}
    sibling_names = _fold_names(children)
    for child, inner_names in child_names.items():
        if len(inner_names & sibling_names) > 1:
            raise LayoutError(
                f"{child.path} repeats the class directories beside it, so it is either a split or a class. If it is a "
                "split, name it val or test and move the classes beside it into train. Otherwise move it out."
            )
    counts = Counter(name for inner_names in child_names.values() for name in inner_names)
    shared = [name for name, count in counts.items() if count > 1 and not _GROUP_NAME.fullmatch(name)]
    if len(shared) > 1 and 2 * len(shared) >= len(counts) and not any(child.images for child in children):
        raise LayoutError(
            f"The directories {subject} all contain {format_names(sorted(shared))}, so either level could be the "
            "classes. If the inner level is, name the outer directories train, val and test, or merge them. If the "
            "outer level is, pass --group-by folder, or move each class's images up into it."
        )
