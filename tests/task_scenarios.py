"""A cross-validated run of each task, and one on cached activations. As a script, each rank pickles its results."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from training_cases import make_band_images

import lamina
from lamina import distributed, nn
from lamina.training import run_training

CASES = "classification", "multilabel", "regression", "segmentation", "cached"


def write_case(root, case):
    """Writes the data of `case`, and returns its arguments of `run_training`. No network has trainable BatchNorm."""
    lamina.manual_seed(1)
    pixels, labels = make_band_images(12 if case == "segmentation" else 48, brightness=25)
    if case == "cached":
        data = {"train": (pixels, labels), "validation": make_band_images(32, brightness=25)}
        return {"data": data, "model": "resnet18", "freeze": "body", "views": 2, "lr": 1e-3}
    if case == "segmentation":
        for name, images in ("images", pixels), ("masks", np.uint8(pixels >= 70)):
            (root / name).mkdir(parents=True)
            for index, image in enumerate(images):
                Image.fromarray(image.repeat(4, 0).repeat(4, 1)).save(root / name / f"{index}.png")
        return {"data": root, "model": nn.Conv2d(1, 2, 1), "folds": 2, "batch_size": 4}
    head = nn.Linear(72, 3 if case == "classification" else 2)
    options = {"model": nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), head), "folds": 2, "task": case}
    if case == "classification":
        return options | {"data": (pixels, labels), "class_weights": {"0": 2}}
    root.mkdir()
    rows = ["path,first,second"]
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image).save(root / f"{index}.png")
        first, second = (label + 0.5, label / 3) if case == "regression" else (label % 2, int(label < 2))
        rows.append(f"{index}.png,{first},{second}")
    (root / "labels.csv").write_text("\n".join(rows))
    return options | {"data": root / "labels.csv", "label_column": ["first", "second"]}


def run_case(case, directory, **options):
    """Returns the trained weights, the losses of the scored images and the temperature."""
    arguments = {"epochs": 2, "batch_size": 8, "optimizer": "sgd", "lr": 0.05, "quiet": True}
    arguments |= write_case(directory / f"{case}-data-{distributed.get_rank()}", case)
    with mock.patch("lamina.training.run.write_report"):  # which would take most of the time
        result = run_training(out=directory / case, **arguments | options)
    module = result.classifier.module
    values = {name: np.array(x) for name, x in (module.fc if case == "cached" else module).state_dict().items()}
    return values | {"loss": result.evaluation.loss, "temperature": result.summary["temperature"] or 0}


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=5e-3, atol=5e-3 * np.abs(values).max(), err_msg=name)


if __name__ == "__main__":
    results = {case: run_case(case, Path.cwd()) for case in CASES}
    Path(f"tasks-{distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
