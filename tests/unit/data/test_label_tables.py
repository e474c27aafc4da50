"""Which columns and tables give the images, labels and splits."""

import json

import pytest
from image_files import write_file, write_images

from lamina.data import open_data
from lamina.errors import DataError, SettingsError

IMAGE_COUNT = 12
FILES = [f"{index}.png" for index in range(IMAGE_COUNT)]
LABELS = ["cat", "dog"] * 6
ROW_NUMBERS = range(IMAGE_COUNT - 1, -1, -1)


def write_csv(path, columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return write_file(path, "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows).encode())


def get_labels(samples):
    return {samples.image(index).name: samples.classes[label] for index, label in enumerate(samples.labels)}


def get_sizes(data):
    return {split: len(samples) for split, samples in data.parts.items()}


@pytest.fixture
def open_columns(tmp_path):
    write_images(tmp_path / "images", *FILES)

    def open_table(columns, **options):
        write_csv(tmp_path / "labels.csv", columns)
        return open_data(tmp_path, **options)

    return open_table


@pytest.mark.parametrize("number_name", ["id", "", "Unnamed: 0", "task_id", "index", "image_id"])
@pytest.mark.parametrize("path_name", ["img_path", "scan"])
def test_a_row_number_is_not_the_image(open_columns, number_name, path_name):
    data = open_columns({number_name: ROW_NUMBERS, path_name: FILES, "species": LABELS})
    assert get_labels(data.train) == dict(zip(FILES, LABELS, strict=True))
    assert f"images from column {path_name!r}, labels from column 'species'" in data.sources[0]


def test_a_number_with_an_image_name_takes_precedence_over_a_row_number(open_columns):
    data = open_columns({"id": ROW_NUMBERS, "photo_no": range(12), "label": LABELS})
    assert get_labels(data.train) == dict(zip(FILES, LABELS, strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"id": ROW_NUMBERS, "code": range(12)},
        {"id": ROW_NUMBERS, "path": [f"gone/{index}.jpg" for index in range(12)]},
        {"id": ROW_NUMBERS, "left": FILES, "right": FILES[::-1]},
    ],
)
def test_an_ambiguous_image_column_needs_the_option(open_columns, columns):
    with pytest.raises(DataError, match="--image-column"):
        open_columns(columns | {"label": LABELS})
    assert get_labels(open_columns(columns | {"label": LABELS}, image_column="id").train)["11.png"] == "cat"


@pytest.mark.parametrize("name", ["patient", "Patient ID", "width", "x", "fold", "caption"])
def test_a_column_with_another_meaning_is_the_label_only_on_request(open_columns, name):
    columns = {"file": FILES, name: [1, 2, 3] * 4}
    with pytest.raises(DataError, match="--label-column"):
        open_columns(columns)
    assert open_columns(columns, label_column=name).classes == ("1", "2", "3")


def test_a_coordinate_is_not_the_label(open_columns):
    columns = {"file": FILES, "x": [3, 4] * 6, "y": [5, 6] * 6}
    with pytest.raises(DataError, match="--label-column"):
        open_columns(columns)
    assert open_columns(columns | {"class": LABELS}).classes == ("cat", "dog")
    assert open_columns({"x": FILES, "y": LABELS}).classes == ("cat", "dog")


def test_two_label_names_must_agree(open_columns):
    assert open_columns({"file": FILES, "class": LABELS, "class_id": [0, 1] * 6}).classes == ("cat", "dog")
    with pytest.raises(DataError, match="both named as labels"):
        open_columns({"file": FILES, "class": LABELS, "target": [0, 1, 2] * 4})


def test_unnamed_columns_are_selected_by_number(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    path = write_file(tmp_path / "t.csv", b"a.png,red,round\nb.png,blue,square\n")
    with pytest.raises(DataError, match="which of '2', '3'"):
        open_data(path)
    assert open_data(path, label_column="3").classes == ("round", "square")


@pytest.mark.parametrize(
    ("name", "train_value", "held_out_value", "split"),
    [
        ("is_valid", "False", "True", "validation"),
        ("isTest", "", "1", "test"),
        ("is_training_image", "1", "0", "test"),
        ("phase", "train", "val", "validation"),
        ("data set", "Train", "TEST", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("use_for_training", "yes", "no", "test"),
        ("usedInTraining", "Y", "N", "test"),
        ("include_in_test_set", "0", "1", "test"),
        ("validation_flag", "", "true", "validation"),
        ("purpose", "train", "dev", "validation"),
        ("partition", "train", "hold-out", "test"),
    ],
)
@pytest.mark.parametrize("label_name", ["label", "species"])
def test_split_columns_under_other_names(open_columns, name, train_value, held_out_value, split, label_name):
    data = open_columns({"file": FILES, label_name: LABELS, name: [train_value] * 8 + [held_out_value] * 4})
    assert get_sizes(data) == {"train": 8, split: 4} and list(get_labels(data.evaluation_split)) == FILES[8:]
    assert f"splits from column {name!r}" in data.sources[0]


def test_several_split_flags(open_columns):
    flags = {"is_val": [0] * 8 + [1, 1, 1, 0], "is_test": [0] * 11 + [1]}
    assert get_sizes(open_columns({"file": FILES, "label": LABELS} | flags)) == {"train": 8, "validation": 3, "test": 1}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("split", [0, 0, 1]),
        ("partition", [0, 1, 2]),
        ("set", ["A", "A", "B"]),
        ("eval_status", [0, 1, 2]),
        ("train_or_test", [0, 0, 1]),
        ("training_group", ["A", "A", "B"]),
        ("exclude_from_training", [0, 0, 1]),
        ("held_back", ["no", "no", "yes"]),
        ("valid", [1, 1, 0]),
        ("stage", ["train", "test", "extra"]),
    ],
)
def test_an_ambiguous_split_column_is_refused_by_name(open_columns, name, values):
    columns = {"file": FILES, "label": LABELS, name: values * 4}
    with pytest.raises(DataError, match=f"'{name}'.*--split-column none"):
        open_columns(columns)
    assert get_sizes(open_columns(columns, split_column="none")) == {"train": 12}


def test_ordinary_attributes_are_not_splits(open_columns):
    attributes = {"vehicle": ["train", "bus"] * 6, "fold": [0, 1, 2] * 4, "phase": ["arterial", "venous"] * 6}
    data = open_columns({"file": FILES, "label": ["valid", "test"] * 6} | attributes)
    assert get_sizes(data) == {"train": 12} and "not used: columns 'vehicle', 'fold', 'phase'" in data.sources[0]


@pytest.mark.parametrize("marker", ["NaN", "nan", "#N/A", "n/a", "NA", "None", "?", ""])
def test_missing_labels_among_numbers_are_counted(open_columns, marker):
    data = open_columns({"file": FILES, "label": ["0.0", "1.0"] * 5 + [marker] * 2})
    assert data.train.counts() == {"0": 5, "1": 5}
    assert [reason.split(" of ")[0] for _, reason in data.skipped] == ["Row 12", "Row 13"]


def test_missing_labels_among_names(open_columns):
    assert open_columns({"file": FILES, "label": ["none", "scratch", "#N/A"] * 4}).classes == ("none", "scratch")
    with pytest.raises(DataError, match="either a missing value or a class"):
        open_columns({"file": FILES, "label": ["EU", "NA"] * 6})


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("label", ["rust", "scab", "rust scab", "scab rust"], "multilabel"),
        ("label", ["cat dog", "dog bird", "bird cat fish", "fish dog"], "multilabel"),
        ("label", ["bird cat", "bird dog", "cat dog"], "multilabel"),
        ("label", ["a+b+c", "b+c+d", "a+c+d", "c+d+e"], "multilabel"),
        ("label", ["Mass|Edema", "Hernia"], "multilabel"),
        ("label", ["sea, sky", "sea, sand", "sand, sky", "forest"], "multilabel"),
        ("label", ["['a', 'b']", "['c']"], "multilabel"),
        ("target", ["16 0", "7"], "multilabel"),
        ("tags", ["clear primary", "haze primary", "cloudy"], "multilabel"),
        ("label", ["a b", "c b", "a b d", "c b d", "a b e", "c b e"], "multilabel"),
        ("label", [index / 8 for index in range(12)], "regression"),
        ("thickness", [f"{index},25" for index in range(12)], "regression"),
    ],
)
def test_another_task_is_never_read_as_classes(open_columns, name, values, task):
    for options in {}, {"label_column": name}:
        assert open_columns({"file": FILES, name: (values * 12)[:12]}, **options).train.task == task


@pytest.mark.parametrize("name", ["label", "mask"])
def test_a_column_of_masks_is_refused_by_name(open_columns, name):
    for options in {}, {"label_column": name}:
        with pytest.raises(DataError, match="this is segmentation data"):
            open_columns({"file": FILES, name: [f"masks/{name}" for name in FILES]}, **options)


def test_one_row_for_each_tag_needs_the_task(open_columns):
    with pytest.raises(DataError, match="--task multilabel"):
        open_columns({"file": FILES[:6] * 2, "label": ["a"] * 6 + ["b"] * 6})


@pytest.mark.parametrize(
    "names",
    [
        ["dog", "hot dog", "corn dog"],
        ["apple", "pear", "rotten apple", "rotten pear"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["baseball", "bat", "baseball bat", "ice cream", "palm tree", "fire truck"],
        ["T-shirt/top", "Ankle boot", "Shirt"],
        ["red apple", "green apple", "red pepper", "green pepper"],
        ["bull terrier", "pit bull", "fox terrier", "red fox", "great dane", "border collie"],
        ["orange juice", "blood orange", "apple juice", "green apple"],
        ["tube", "test tube", "flask"],
        ["-1", "1"],
        ["0", "255"],
        ["-2", "-1", "0", "1", "2"],
        ["ace of spades", "ace of clubs", "two of spades", "two of clubs"],
        [str(index) for index in range(12)],
    ],
)
def test_ordinary_class_names_are_accepted(open_columns, names):
    assert set(open_columns({"file": FILES, "label": (names * 12)[:12]}).classes) == set(names)


@pytest.mark.parametrize(
    "names", [("cat", "dog"), ("car", "train", "target"), tuple("012345678"), ("x", "y", "a", "b")]
)
def test_one_hot_columns(open_columns, names):
    expected = (names * 12)[:12]
    data = open_columns({"filename": FILES} | {name: [float(name == label) for label in expected] for name in names})
    assert get_labels(data.train) == dict(zip(FILES, expected, strict=True))


def test_columns_that_are_not_one_hot(open_columns):
    columns = {"file": FILES, "cat": [1, 0, 0] * 4, "dog": [0, 1, 0] * 4}
    with pytest.raises(DataError, match=r"Row 4 .* marks none"):
        open_columns(columns)
    data = open_columns(columns, label_column=["cat", "dog"])
    assert data.train.counts() == {"cat": 4, "dog": 4} and len(data.skipped) == 4
    assert open_columns(columns | {"grass": [1] * 12}).train.task == "multilabel"
    data = open_columns(columns | {"bird": [0, 0, 1] * 4, "is_valid": [0] * 9 + [1] * 3})
    assert data.validation.counts() == {"bird": 1, "cat": 1, "dog": 1}


@pytest.mark.parametrize("prefix", ["/home/ann/set/images/", "C:\\Users\\Ann\\pics\\", "../input/x/", "gs://bucket/"])
def test_paths_from_another_machine(open_columns, prefix):
    data = open_columns({"path": [prefix + name for name in FILES], "label": LABELS})
    assert get_labels(data.train) == dict(zip(FILES, LABELS, strict=True)) and not data.skipped


def test_a_missing_file_is_not_replaced_by_another_file_of_that_name(tmp_path):
    paths = write_images(tmp_path, "cat/1.png", "cat/2.png", "dog/1.png")
    cells = ["/old/cat/1.png", "/old/dog/1.png", "/old/dog/2.png", "/old/emu/2.png"]
    data = open_data(write_csv(tmp_path / "t.csv", {"path": cells, "label": ["cat", "dog", "dog", "emu"]}))
    assert data.train.source == [paths[0], paths[2]]
    assert [path for path, _ in data.skipped] == [*cells[2:], str(paths[1])]


@pytest.mark.parametrize("table_name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("directories", [["."], ["train"], ["train", "test"], ["data/train", "data/test"]])
def test_hugging_face_metadata(tmp_path, table_name, directories):
    for directory in directories:
        write_images(tmp_path / directory, "1.png", "2.png")
        if table_name.endswith("csv"):
            write_csv(tmp_path / directory / table_name, {"file_name": ["1.png", "2.png"], "label": [7, 3]})
        else:
            records = [{"file_name": "1.png", "label": 7}, {"label": 3, "file_name": "2.png", "extra": {"a": None}}]
            write_file(tmp_path / directory / table_name, "\n".join(map(json.dumps, records)).encode())
    data = open_data(tmp_path)
    assert len(data.parts) == len(directories) and not data.skipped
    assert all(get_labels(samples) == {"1.png": "7", "2.png": "3"} for samples in data.parts.values())
    assert data.evaluation_split.image(0).parent == tmp_path / directories[-1]


def test_malformed_json_lines_name_the_row(tmp_path):
    with pytest.raises(DataError, match=r"Row 2 .* not valid JSON"):
        open_data(write_file(tmp_path / "metadata.jsonl", b'{"file_name": "a.png"}\n{"file_name"\n'))


def test_split_directories_in_the_paths_are_used(tmp_path):
    names = ["train/1.png", "train/2.png", "test/1.png"]
    write_images(tmp_path, *names)
    write_csv(tmp_path / "labels.csv", {"file": names, "label": "aba"})
    assert get_sizes(open_data(tmp_path)) == {"train": 2, "test": 1}


@pytest.mark.parametrize("columns", [{"file": FILES[8:]}, {"file": FILES[8:], "label": LABELS[8:]}])
def test_a_table_of_held_out_images_is_used(open_columns, tmp_path, columns):
    write_csv(tmp_path / "val.csv", columns)
    assert get_sizes(open_columns({"file": FILES, "label": LABELS})) == {"train": 8, "validation": 4}


def test_spellings_are_compared_across_splits(open_columns):
    with pytest.raises(DataError, match="one spelling"):
        open_columns({"file": FILES, "label": ["cat"] * 8 + ["Cat"] * 4, "split": ["train"] * 8 + ["val"] * 4})


@pytest.mark.parametrize("option", ["image_column", "label_column", "split_column"])
def test_an_option_that_cannot_apply_raises(open_columns, tmp_path, option):
    with pytest.raises(SettingsError, match="no column 'absent'"):
        open_columns({"file": FILES, "label": LABELS}, **{option: "absent"})
    write_images(tmp_path, "classes/a/1.png", "classes/b/1.png")
    for data in (tmp_path / "classes", None, "mnist", ([], [])):
        with pytest.raises(SettingsError, match="cannot apply"):
            open_data(data, **{option: "absent"})


def test_a_row_number_under_an_unknown_name_is_not_the_label(open_columns):
    with pytest.raises(DataError, match="--label-column"):
        open_columns({"file": FILES[:6], "n": range(6)})


def test_a_flag_named_mask_is_a_class(open_columns):
    assert open_columns({"file": FILES, "has_mask": ["yes", "no"] * 6}).classes == ("no", "yes")


def test_the_ids_of_absent_test_images_hold_out_nothing(tmp_path):
    write_images(tmp_path, "train/1.png", "train/2.png")
    write_csv(tmp_path / "train.csv", {"id": [1, 2], "label": "ab"})
    write_csv(tmp_path / "test.csv", {"id": [1]})
    assert get_sizes(open_data(tmp_path)) == {"train": 2}


@pytest.mark.parametrize("cell", ["NaN", "maybe"])
def test_an_invalid_value_does_not_hide_a_split_flag(open_columns, cell):
    with pytest.raises(DataError, match=f"Row 13 .* '{cell}' in a split column"):
        open_columns({"file": FILES, "label": LABELS, "is_valid": [0] * 8 + [1] * 3 + [cell]})


def test_one_hot_columns_with_exponents_missing_values_and_remarks(open_columns):
    columns = {"cat": ["1E+00", "0E+00", "NaN"] * 4, "dog": [0, 1, "#N/A"] * 4, "Remarks": ["blurred", ""] * 6}
    data = open_columns({"file": FILES} | columns)
    assert data.train.counts() == {"cat": 4, "dog": 4} and len(data.skipped) == 4


@pytest.mark.parametrize(
    ("name", "values", "sizes"),
    [
        ("use_for_training", ["yes", "yes", "no"], {"train": 8, "test": 4}),
        ("exclude_from_training", [0, 0, 1], {"train": 8, "test": 4}),
        ("final_validation", [0, 0, 1], {"train": 8, "validation": 4}),
    ],
)
def test_split_column_selects_a_boolean_column(open_columns, name, values, sizes):
    assert get_sizes(open_columns({"file": FILES, "label": LABELS, name: values * 4}, split_column=name)) == sizes


def test_a_test_result_is_not_a_split(open_columns):
    assert get_sizes(open_columns({"file": FILES, "label": LABELS, "test_result": [0, 1] * 6})) == {"train": 12}
    assert open_columns({"file": FILES, "covid_test": [0, 1] * 6}).classes == ("0", "1")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["0.5", "1", "2"], "regression"),
        (["1,5", "2,25"], "regression"),
        (["salt", "pepper", "salt & pepper"], "multilabel"),
        (["rust", "scab", "rust scab"], "multilabel"),
        (["sea, sky", "sea, sand", "forest"], "multilabel"),
        (["0", "1", "0", "1", "0", "-1"], "either a missing value or a class"),
        (["0", "1", "2", "-999"], "either a missing value or a class"),
        (["0", "1", "255"], "either a missing value or a class"),
        (["cat", "dog", "-1"], "either a missing value or a class"),
        (["train_cat", "train_dog", "test_cat", "test_dog"], "include the split"),
    ],
)
def test_label_column_resolves_ambiguous_labels(open_columns, values, cause):
    columns = {"file": FILES, "label": (values * 12)[:12]}
    with pytest.raises(DataError, match=f"--task {cause}.*--task classification|{cause}.*--label-column 'label'"):
        open_columns(columns)
    assert set(open_columns(columns, label_column="label").classes) == set(values)


def test_fractional_classes_need_one_spelling(open_columns):
    with pytest.raises(DataError, match="one spelling"):
        open_columns({"file": FILES, "label": ["0.5", "0.50", "1.5"] * 4}, label_column="label")


def test_a_possible_sentinel_that_is_read_as_a_class_is_reported(open_columns):
    labels = [-1, 0, 1] * 4
    for data in open_columns({"file": FILES, "label": labels}), open_data((FILES, labels)):
        assert len(data.classes) == 3 and "the label -1 is read as a class" in data.sources[0]


@pytest.mark.parametrize(
    "pattern",
    ["/data/upload/1/8f3a0000-{}", "/data/upload/7/12345678-{}", "/data/local-files/?d={}", "s3://a/{}?Expires=1"],
)
def test_label_studio_export(open_columns, pattern):
    images = map(pattern.format, FILES)
    data = open_columns({"annotator": [1] * 12, "choice": LABELS, "id": ROW_NUMBERS, "image": images})
    assert get_labels(data.train) == dict(zip(FILES, LABELS, strict=True)) and not data.skipped


def test_two_uploads_are_not_mapped_to_one_file(open_columns):
    with pytest.raises(DataError, match=r"but only .* exists"):
        open_columns({"image": ["/data/upload/1/8f3a0000-1.png", "/data/upload/1/8f3a0001-1.png"], "label": "ab"})


@pytest.mark.parametrize(
    ("table_name", "directory"), [("labels.csv", "images"), ("labels.csv", "photos"), ("truth.csv", "images")]
)
def test_names_that_match_no_image_are_the_reported_cause(tmp_path, table_name, directory):
    write_images(tmp_path / directory, "im0.png", "im1.png")
    write_csv(tmp_path / table_name, {"file": ["photo0.png", "photo1.png"], "label": "ab"})
    with pytest.raises(DataError, match=rf"names no image .*'photo0.png'.*'{directory}/im0.png'"):
        open_data(tmp_path)


def test_a_lone_metadata_column_is_explained(open_columns):
    with pytest.raises(DataError, match=r"no labels.*suggests metadata.*--label-column 'photographer'"):
        open_columns({"file": FILES, "photographer": [0, 1] * 6})


def test_split_affixes_in_the_paths_are_used(tmp_path):
    names = ["train_cats/1.png", "train_dogs/1.png", "test_cats/1.png"]
    write_images(tmp_path, *names)
    write_csv(tmp_path / "labels.csv", {"file": names, "label": "aba"})
    assert get_sizes(open_data(tmp_path)) == {"train": 2, "test": 1}
