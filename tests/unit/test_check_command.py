import json

import pytest
from image_files import write_images

from lamina.cli import main
from lamina.data import open_data


@pytest.fixture
def run_check(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["check", *map(str, arguments)])
        assert not stop.value.code
        return capsys.readouterr().out

    return run_command


def test_the_column_options_are_used_and_named(tmp_path, run_check):
    write_images(tmp_path, *(f"{prefix}{index}.png" for prefix in "xy" for index in range(4)))
    rows = [
        f"x{index}.png,y{index}.png,{index % 2},{1 - index % 2},{'val' if index == 3 else 'train'}"
        for index in range(4)
    ]
    (table := tmp_path / "table.csv").write_text("\n".join(["before,after,cat,dog,stage", *rows]))
    options = "--image-column after --label-column cat --label-column dog --split-column stage"
    record = json.loads(run_check(table, *options.split(), "--json"))
    assert (record["classes"], record["parts"]) == ({"cat": 2, "dog": 2}, {"train": 3, "validation": 1})
    text = run_check(table, *options.split())
    assert all(repr(column) in text for column in ("after", "cat", "dog", "stage"))


def test_no_problems_is_printed_only_if_nothing_was_left_out(tmp_path, run_check):
    write_images(tmp_path, "a/1.png", "b/1.png")
    text, sources = run_check(tmp_path), open_data(tmp_path).sources
    assert "No problems found" in text and sources and all(source in text for source in sources)
    (tmp_path / "empty_class").mkdir()
    text = run_check(tmp_path)
    assert "No problems found" not in text and "empty_class" in text


def test_a_class_without_training_images_is_a_finding(tmp_path, run_check):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "test/c/1.png")
    assert json.loads(run_check(tmp_path, "--json"))["findings"] == ["Classes without training images: c"]
