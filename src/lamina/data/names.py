"""Parses, normalizes and sorts the names of directories, files and classes."""

import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import PurePath

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trn", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "valset"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "tst", "testset", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_SPLIT_QUALIFIERS = {"is", "in", "for", "set", "split", "data", "image", "images", "labels", "public", "private"}
_DIGITS = re.compile("0*([0-9]+)")
_SPLIT_AFFIX = rf"(?i:({'|'.join(sorted(_SPLIT_BY_WORD, key=len, reverse=True))})(?:[\W_]*set)?)"
# A whole word, as in `cats_train` and `trainA`, takes precedence over `traincats` and `catstrain`.
_AFFIX_PATTERNS = (
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])){_SPLIT_AFFIX}(?![a-z])",
    f"^{_SPLIT_AFFIX}",
    f"{_SPLIT_AFFIX}$",
)


def split_words(name: str) -> list[str]:
    """The lowercase words of a snake_case, camelCase or spaced name, without its numbers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"t10k|[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced))


def find_split_name(name: str) -> str | None:
    """Returns the split that a name such as `Valid`, `mnist_train.csv` or `t10k-images` denotes."""
    splits = {_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def map_split_names(names: Iterable[str]) -> dict[str, str | None]:
    """`find_split_name` of each name. Beside another test set, `eval` and `PublicTest` are the validation set."""
    splits = {name: find_split_name(name) for name in names}
    test_names = [name for name, split in splits.items() if split == "test"]
    tuning_names = [name for name in test_names if re.search("eval|public", name.lower())]
    if len(tuning_names) < len(test_names) and "validation" not in splits.values():
        splits |= dict.fromkeys(tuning_names, "validation")
    return splits


def parse_split_name(name: str) -> str | None:
    """Like `find_split_name`, but None for a name that has unrelated words too, such as `steam train`."""
    words = [word for word in split_words(name) if word not in _SPLIT_QUALIFIERS]
    return _SPLIT_BY_WORD.get(words[0]) if len(words) == 1 else None


def partition_split_affix(name: str) -> tuple[str, str]:
    """Returns `("train", "cats")` for `train_cats` or `catsTrain`. The affix is empty if `name` has no split word."""
    for pattern in _AFFIX_PATTERNS:
        if match := re.search(pattern, name):
            fragments = name[: match.start()], name[match.end() :]
            return match[1].lower(), "_".join(filter(None, (fragment.strip(" _.-") for fragment in fragments)))
    return "", name


def find_affixed_names(names: Collection[str]) -> list[str]:
    """Returns the names that differ only in a split word, like `train_cats` and `test_cats`, if half of `names` do."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        affix, stem = partition_split_affix(name)
        groups[stem.casefold()][affix] = name
    repeated = [group for stem, group in groups.items() if stem and len(group) > 1]
    affixed = [name for group in repeated for name in group.values()]
    is_coincidence = len(repeated) == 1 and "" in repeated[0]  # `tube` and `test tube`
    return affixed if 2 * len(affixed) >= len(names) and not is_coincidence else []


def find_spelling_conflict(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two class names that differ only in case, spaces or a final period."""
    spellings: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name)
        # `a` and `A` may be different classes.
        key = "".join(key.casefold().rstrip(".").split()) if len(name) > 1 else key
        if (first := spellings.setdefault(key, name)) != name:
            return first, name
    return None


def find_common_directory(paths: Iterable[str | os.PathLike[str]]) -> PurePath:
    """Returns the deepest directory that contains all `paths`. Unlike `os.path.commonpath`, it never raises."""
    levels = zip(*{PurePath(path).parts[:-1] for path in paths}, strict=False)
    return PurePath(*[names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)])


def normalize_name(label: object) -> str:
    """Converts to Unicode NFC, since macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", str(label))


def make_natural_sort_key(name: str) -> str:
    """Sorts `2` before `10`, ignoring case. A string key takes less memory than a tuple."""
    return _DIGITS.sub(_encode_number, name.casefold()) + "\0\0" + name


def _encode_number(number: re.Match[str]) -> str:
    return f"\0{chr(min(len(number[1]), sys.maxunicode))}{number[1]}"
