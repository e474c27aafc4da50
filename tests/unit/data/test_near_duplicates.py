import io
import json

import numpy as np
import pytest
from image_files import encode_image, make_random_pixels, write_file
from PIL import Image, ImageDraw, ImageOps

from lamina.data import audit, near_duplicates, open_data, split
from lamina.data.near_duplicates import find_close_pairs


def make_photo(seed, size=(120, 90)):
    return Image.fromarray(make_random_pixels(seed, (9, 12, 3))).resize(size, Image.Resampling.BICUBIC)


def recompress_jpeg(image, quality):
    return Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality))).copy()


def audit_images(images, labels=None):
    return audit(open_data((images, labels or ["a"] * len(images))))


COPIES = {
    "quality 90": lambda image: recompress_jpeg(image, 90),
    "quality 40": lambda image: recompress_jpeg(image, 40),
    "half size": lambda image: image.resize((60, 45), Image.Resampling.BILINEAR),
    "enlarged": lambda image: image.resize((600, 450), Image.Resampling.LANCZOS),
    "stretched": lambda image: image.resize((64, 64)),
    "mirrored": ImageOps.mirror,
    "all three": lambda image: recompress_jpeg(ImageOps.mirror(image).resize((80, 60)), 70),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_clustered_with_its_original_only(kind):
    photos = [make_photo(seed) for seed in range(5)]
    report = audit_images([*photos, COPIES[kind](photos[2])])
    assert report.near_duplicates == [["train[2]", "train[5]"]] and not report.duplicates


def test_copies_across_provided_splits_are_reported_and_not_scored(tmp_path):
    original = write_file(tmp_path / "train/a/1.jpg", encode_image(make_photo(0, (1001, 751)), "JPEG"))
    copy = write_file(tmp_path / "test/a/1.png", encode_image(ImageOps.mirror(make_photo(0, (200, 150)))))
    write_file(tmp_path / "train/b/2.png", encode_image(make_photo(1)))
    distinct = write_file(tmp_path / "test/b/3.png", encode_image(make_photo(2)))
    report = audit(open_data(tmp_path))
    record = json.loads(json.dumps(report.to_dict()))
    assert record["near_duplicates"] == record["leaks"] == [[str(original), str(copy)]]
    assert record["findings"] == [f"In more than one part, so not scored: {original} ~ {copy} (near duplicates)"]
    assert (len(report.clean.train), len(report.clean.test), report.clean.test.name(0)) == (2, 1, str(distinct))


def test_findings_distinguish_exact_from_near_duplicates():
    first, second = make_photo(0), make_photo(1)
    findings = audit_images([first, first, recompress_jpeg(first, 80), second, second]).format_findings()
    assert "  train[0] = train[1] ~ train[2] (near duplicates)" in findings and "  train[3] = train[4]" in findings


def test_clusters_stay_on_one_side_when_every_image_has_copies():
    images = [recompress_jpeg(make_photo(seed), quality) for seed in range(20) for quality in (95, 80, 60)]
    data = audit_images(images, ["ab"[index // 3 % 2] for index in range(60)]).clean
    for seed in range(3):
        result = split(data, seed=seed)
        assert result.validation.counts() == {"a": 6, "b": 6} and len(result.train) == 48
        assert not set(result.train.rows // 3) & set(result.validation.rows // 3)


def test_a_copy_in_another_group_is_not_validated_on(tmp_path):
    for index in range(20):
        for patient in index, index + 20:
            image = recompress_jpeg(make_photo(index), 90 - patient)
            write_file(tmp_path / f"{'ab'[index % 2]}/p{patient}/copy.png", encode_image(image))
            write_file(tmp_path / f"{'ab'[index % 2]}/p{patient}/unique.png", encode_image(make_photo(100 + patient)))
    result = split(audit(open_data(tmp_path, group_by="folder")).clean)
    assert len(result.validation) >= 8 and not set(result.train.clusters) & set(result.validation.clusters)


def test_a_mirror_image_under_another_label_is_no_finding():
    photo = make_photo(0)
    assert audit_images([photo, ImageOps.mirror(photo)], ["left", "right"]).format_findings() == []


def test_copies_under_two_labels_are_reported_and_still_validated_on():
    images = [recompress_jpeg(make_photo(seed), quality) for seed in range(10) for quality in (95, 50)]
    report = audit_images(images, ["high", "low"] * 10)
    assert len(report.near_conflicts) == 10 and not report.conflicts
    assert split(report.clean).validation.counts() == {"high": 2, "low": 2}


def test_distinct_digits_are_not_clustered():
    assert audit(open_data()).format_findings() == []


@pytest.mark.parametrize("background", ["plain", "textured"])
def test_small_distinct_subjects_on_one_background_are_not_clustered(background):
    images = []
    for x, color in (60, "red"), (60, "green"), (70, "red"), (60, None):
        image = Image.new("RGB", (256, 256), "white") if background == "plain" else make_photo(0, (256, 256))
        if color:
            ImageDraw.Draw(image).ellipse((x, 90, x + 10, 100), fill=color)
        images.append(image)
    assert audit_images(images).near_duplicates == []


def test_one_pattern_under_independent_noise_is_not_clustered():
    images = make_random_pixels(0, (6, 128, 128), high=30)
    images[:, :40] += 150
    assert audit_images(images).near_duplicates == []


def test_high_bit_depth_copies_are_clustered():
    images = [np.asarray(make_photo(seed).convert("F")) * 1e-4 for seed in range(3)]
    assert audit_images([*images, images[0][:, ::-1]]).near_duplicates == [["train[0]", "train[3]"]]


def test_similar_images_cause_no_pixel_comparisons(monkeypatch):
    monkeypatch.setattr(near_duplicates, "is_copy", lambda *images, allow_mirror: pytest.fail("compared two images"))
    images = np.asarray(make_photo(0, (16, 16)).convert("L")) // 2 + make_random_pixels(0, (3000, 16, 16), high=8)
    assert audit_images(images).near_duplicates == []


def test_the_search_finds_planted_pairs_across_many_leaves():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(1501, 16)).astype(np.float32)
    vectors = np.concatenate([vectors, vectors[:50] + random.normal(0, 0.01, (50, 16)).astype(np.float32)])
    pairs = find_close_pairs(vectors, np.full(len(vectors), 0.5, np.float32))
    assert sorted(pairs.tolist()) == [[index, 1501 + index] for index in range(50)]
