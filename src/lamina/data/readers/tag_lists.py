"""Distinguishes lists of tags from class names that contain separators, and splits the lists."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

_BAR_OR_SEMICOLON, _COMMA, _SPACE, _CONJUNCTION = "[|;]", ",", r"\s", "[+/&]"
_INDEX_LIST = re.compile(r"\d+(( +|, +)\d+)+|\d+(,\d+){2,}")


class TagList(NamedTuple):
    """The evidence that a column lists tags."""

    example: str
    separator: str
    is_evident: bool
    """False if the labels may also be classes, as `salt & pepper` beside `salt` and `pepper`."""


def find_tag_list(labels: Collection[str], *, is_tag_column: bool = False) -> TagList | None:
    """Looks for labels that list several tags. `golden retriever` and `tench, Tinca tinca` are single names."""
    for label in labels:
        if len(split_tags(label, _BAR_OR_SEMICOLON)) > 1:
            return TagList(label, _BAR_OR_SEMICOLON, is_evident=True)
    if label := next(filter(_INDEX_LIST.fullmatch, labels), ""):
        return TagList(label, r"[,\s]", is_evident=True)
    for separator in (_COMMA, _SPACE, _CONJUNCTION):
        sequences = {label: split_tags(label, separator) for label in labels}
        tags = {label: frozenset(sequence) for label, sequence in sequences.items()}
        lists = {label: tag_set for label, tag_set in tags.items() if len(tag_set) > 1}
        set_counts, tag_counts = Counter(tags.values()), Counter(tag for tag_set in tags.values() for tag in tag_set)
        if separator == _COMMA or is_tag_column:
            combinations = [label for label, tag_set in lists.items() if any(tag_counts[tag] > 1 for tag in tag_set)]
        elif _has_shared_vocabulary([sequences[label] for label in lists], tag_counts):
            combinations = list(lists)
        else:
            combinations = _find_combinations(lists, set_counts)
        # A large vocabulary has a few by chance, as `baseball bat` beside `baseball` and `bat`.
        if combinations and 2 * len(combinations) >= len(lists):
            is_frequent = len(combinations) > max(2, len(labels) / 3) and not _has_fixed_positions(sequences.values())
            occur_alone = separator == _COMMA and all(frozenset([tag]) in set_counts for tag in tag_counts)
            is_reordered = len(set_counts) < len(tags)
            return TagList(combinations[0], separator, is_tag_column or is_reordered or is_frequent or occur_alone)
    return None


def _has_fixed_positions(sequences: Collection[list[str]]) -> bool:
    """Whether the labels are fields of a name, as `Paris, France` and `Lyon, France` are."""
    positions = {(tag, index) for sequence in sequences for index, tag in enumerate(sequence)}
    return len(set(map(len, sequences))) == 1 and len(positions) == len({tag for tag, _ in positions})


def parse_tag_lists(
    labels: Collection[str], known_tags: Collection[str], *, is_tag_column: bool, has_row_per_tag: bool
) -> dict[str, list[str]]:
    """Returns the tags of each label of a multi-label column. `known_tags`, a model's, decide the separator."""
    if known_tags:
        known = set(known_tags)

        has_delimiters = any(re.search("[|;,]", label) for label in labels)

        def count_unknown_tags(separator: str) -> tuple[int, int]:
            unknown = [[tag for tag in split_tags(label, separator) if tag not in known] for label in labels]
            # Where nothing else delimits tags, `sea fog` beside the known `sea` has one new tag.
            word_count = 0 if has_delimiters else sum(len(tag.split()) for tags in unknown for tag in tags)
            return sum(map(bool, unknown)), word_count

        separator = min(("[|;]", "[|;,]", r"[|;,\s]", "[|;,+/&]"), key=count_unknown_tags)
        return {label: split_tags(label, separator) for label in labels}
    tag_list = find_tag_list(labels, is_tag_column=is_tag_column and not has_row_per_tag)
    if tag_list and (tag_list.separator == _BAR_OR_SEMICOLON or _COMMA in tag_list.separator):
        separator = tag_list.separator
    elif has_row_per_tag and not (tag_list and tag_list.is_evident):
        separator = _BAR_OR_SEMICOLON
    elif any(_COMMA in label for label in labels):
        separator = _COMMA
    else:
        separator = tag_list.separator if tag_list else _SPACE
    tags = {label: split_tags(label, f"{_BAR_OR_SEMICOLON}|{separator}") for label in labels}
    # Several people may have filled in one column, each with another separator.
    if (nested := find_tag_list({tag for names in tags.values() for tag in names})) and _are_combinations(tags, nested):
        return {label: split_tags(label, f"{_BAR_OR_SEMICOLON}|{separator}|{nested.separator}") for label in labels}
    return tags


def _are_combinations(tags: dict[str, list[str]], nested: TagList) -> bool:
    """Whether the tags that contain `nested.separator` only recombine others."""
    parts = {tag: split_tags(tag, nested.separator) for names in tags.values() for tag in names}
    return nested.is_evident and all(part in parts for names in parts.values() for part in names)


def _has_shared_vocabulary(sequences: list[list[str]], tag_counts: Counter[str]) -> bool:
    """Whether words recur in varying positions. In names such as `red apple` and `red pear`, each has one position."""
    recurring_count = sum(all(tag_counts[tag] > 1 for tag in sequence) for sequence in sequences)
    movable_tags = {sequence[0] for sequence in sequences} & {tag for sequence in sequences for tag in sequence[1:]}
    return 2 * recurring_count > len(sequences) and len(movable_tags) >= min(2, len(tag_counts) / 3)


def split_tags(label: str, separator: str) -> list[str]:
    """`separator` is a regular expression."""
    return list(filter(None, map(str.strip, re.split(separator, label))))


def _find_combinations(lists: dict[str, frozenset[str]], set_counts: Counter[frozenset[str]]) -> list[str]:
    """The labels whose words occur alone, in another order, or as optional additions to other labels."""
    sizes = {len(tag_set) for tag_set in set_counts}
    additions = {
        label: [tag for tag in tag_set if tag_set - {tag} in set_counts] if len(tag_set) - 1 in sizes else []
        for label, tag_set in lists.items()
    }
    addition_counts = Counter(tag for tags in additions.values() for tag in tags)
    optional_tags = {tag for tag, count in addition_counts.items() if count > 1}
    return [
        label
        for label, tag_set in lists.items()
        if set_counts[tag_set] > 1
        or all(frozenset([tag]) in set_counts for tag in tag_set)
        # One optional word is an ordinary modifier: `apple`, `rotten apple`, `pear`, `rotten pear`.
        or (len(optional_tags) > 1 and not optional_tags.isdisjoint(tag_set))
    ]
