"""The validation split when labels or files change, and the folds of a cross-validation."""

from dataclasses import replace

import numpy as np
import pytest
from image_files import make_random_pixels
from training_cases import write_class_directories

from lamina.data import audit, open_data, split
from lamina.data.folds import select_fold
from lamina.errors import DataError

PIXELS, LABELS = make_random_pixels(0, (240, 8, 8)), np.arange(240) % 3


def get_validation_names(root, **options):
    validation = split(audit(open_data(root)).clean, **options).validation
    return {validation.image(index).name for index in range(len(validation))}


def make_file_data(count, groups=None):
    """Paths that are never read, since the fingerprints are given."""
    data = open_data(([f"{index}.png" for index in range(count)], np.arange(count) % 2))
    fingerprints = np.random.default_rng(0).integers(-(2**63), 2**63, count)
    return replace(data, train=replace(data.train, fingerprints=fingerprints, groups=groups))


def test_files_keep_their_side_when_labels_are_corrected_and_files_are_added_or_removed(tmp_path):
    write_class_directories(tmp_path / "first", PIXELS[:150], LABELS[:150])
    corrected = np.where(np.arange(240) % 7, LABELS, (LABELS + 1) % 3)
    write_class_directories(tmp_path / "second", PIXELS[10:], corrected[10:], start=10)
    common = {f"{index}.png" for index in range(10, 150)}
    for seed in range(3):
        first, second = (get_validation_names(tmp_path / name, seed=seed) for name in ("first", "second"))
        assert first & common == second & common and 15 <= len(first) <= 45
    assert first != get_validation_names(tmp_path / "first", seed=0)


def test_small_classes_of_files_are_on_both_sides(tmp_path):
    data = audit(open_data(write_class_directories(tmp_path, PIXELS[:11], np.repeat(range(4), [5, 3, 2, 1])))).clean
    for seed in range(20):
        counts = split(data, seed=seed).validation.counts()
        assert counts["a"] in (1, 2) and counts["b"] in (1, 2) and (counts["c"], counts["d"]) == (1, 0)


def test_a_large_data_set_keeps_its_fraction_while_it_grows():
    smaller, larger = (split(make_file_data(count)).validation.rows for count in (8000, 12_000))
    assert smaller.tolist() == larger[larger < 8000].tolist() and len(smaller) == pytest.approx(800, abs=80)


def test_many_groups_keep_their_side():
    smaller, larger = (split(make_file_data(count, np.arange(count) // 4)).validation for count in (400, 600))
    assert set(smaller.groups) == {group for group in larger.groups if group < 100} != set()


def test_correcting_a_label_of_an_array_moves_at_most_one_image_of_each_class():
    corrected = np.where(np.arange(240) == 5, 0, LABELS)
    first, second = (set(split(open_data((PIXELS, labels))).validation.rows) for labels in (LABELS, corrected))
    assert len((first ^ second) - {5}) <= 2


def test_folds_are_stratified_and_cover_every_image_once():
    data = open_data({"train": (PIXELS[:120], LABELS[:120]), "test": (PIXELS[120:], LABELS[120:])})
    folds = [select_fold(data, 4, fold) for fold in range(1, 5)]
    assert sorted(np.concatenate([fold.validation.rows for fold in folds])) == list(range(120))
    for fold in folds:
        assert fold.validation.counts() == dict.fromkeys("012", 10) and len(fold.train) == 90 and not fold.test
    assert select_fold(data, 4, None) is data


def test_duplicates_and_groups_share_a_fold():
    copies = audit(open_data((np.concatenate([PIXELS[:30]] * 2), LABELS[:60]))).clean
    grouped = make_file_data(60, np.arange(60) // 6)
    for fold in range(1, 4):
        selected = select_fold(copies, 3, fold)
        assert len(selected.validation) == 20 and not set(selected.train.rows % 30) & set(selected.validation.rows % 30)
        selected = select_fold(grouped, 3, fold)
        assert not set(selected.train.groups) & set(selected.validation.groups)


def test_a_single_image_of_a_class_and_pinned_images_stay_in_training():
    data = open_data((PIXELS[:21], np.repeat([0, 1, 2], [10, 10, 1])))
    folds = [select_fold(data, 2, fold, keep_in_training=np.arange(21) < 4) for fold in (1, 2)]
    assert sorted(np.concatenate([fold.validation.rows for fold in folds])) == list(range(4, 20))


def test_more_folds_than_groups_are_refused():
    with pytest.raises(DataError, match="too few groups"):
        select_fold(make_file_data(60, np.arange(60) // 20), 4, None)
