import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from classifier_cases import BODIES, CLASSES, compute_outputs, make_batch, make_classifier, make_images

import lamina
from lamina import models, nn
from lamina.analysis import activation_maps
from lamina.classifier import Classifier, load_classifier
from lamina.core import safetensors_io
from lamina.data import Preprocessing
from lamina.errors import CaptureError, ModelError, ShapeError
from lamina.tasks import model_file

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def reload_model(original, file):
    original.save(file)
    return lamina.load(file)


@pytest.mark.parametrize("name", BODIES)
def test_a_loaded_model_gives_the_same_logits_at_any_batch_size(name, file):
    original = make_classifier(name)
    loaded = reload_model(original, file)
    assert (loaded.classes, loaded.preprocessing) == (CLASSES, original.preprocessing)
    assert list(loaded.module.state_dict()) == list(original.module.state_dict())
    for count in 1, 5:
        np.testing.assert_array_equal(
            compute_outputs(loaded.module, make_batch(count)), compute_outputs(original.module, make_batch(count))
        )


@pytest.mark.parametrize("name", ["blocks", "shared", "view"])
def test_saving_a_loaded_model_gives_the_same_file(name, file):
    reload_model(make_classifier(name), file).save(second_file := file.with_name("again"))
    first, second = (safetensors_io.read_file(path, {}) for path in (file, second_file))
    assert first.record == second.record
    np.testing.assert_equal(first.arrays, second.arrays)


@pytest.mark.parametrize("name", ["blocks", "shared"])
def test_a_loaded_model_has_the_same_gradients_and_layer_outputs(name, file):
    def collect_values(module):
        outputs = []
        for path, layer in module.named_modules():
            # Copies, since the original's in-place ops overwrite a layer's output later, as torchvision's do.
            layer.register_forward_hook(
                lambda m, x, y, path=path: outputs.append(((path, type(m).__name__), np.array(y.detach())))
            )
        images = lamina.tensor(make_batch(2), requires_grad=True)
        module(images).square().sum().backward()
        gradients = [(name, p.grad.numpy()) for name, p in module.named_parameters() if p.grad is not None]
        return [*outputs, *gradients, ("images", images.grad.numpy())]

    original = make_classifier(name)
    loaded = reload_model(original, file)
    for (label, values), (expected_label, expected) in zip(
        collect_values(loaded.module), collect_values(original.module), strict=True
    ):
        assert label == expected_label
        # A hook that reads a value splits the two graphs into different fusion groups, so the last bit may differ.
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_analysis_reads_a_layers_own_output_before_in_place_ops(file):
    original, image = make_classifier("blocks"), make_images(1)[0]
    stem, block, _ = original.module[0]
    expected = compute_outputs(nn.Sequential(stem, block.conv1, block.bn1), original.preprocessing(image)[None])[0]
    assert expected.min() < 0
    heat_maps = []
    for model in original, reload_model(original, file):
        np.testing.assert_allclose(activation_maps(model, image, "0.1.bn1").values, expected, atol=1e-5)
        heat_maps.append(lamina.explain(model, image, layer="0.1.bn1").heat)
    np.testing.assert_allclose(*heat_maps, atol=1e-4)


def test_layers_of_a_loaded_model_run_alone_and_can_be_changed(file):
    original = make_classifier("blocks")
    module = reload_model(original, file).module
    features = compute_outputs(module.get_submodule("0"), make_batch(3))
    np.testing.assert_array_equal(features, compute_outputs(original.module[0], make_batch(3)))
    clone = copy.deepcopy(module)
    clone.set_submodule("2", nn.Linear(features[0].size, 7))
    clone.get_submodule("1").register_forward_hook(lambda layer, inputs, output: output * 0)
    np.testing.assert_array_equal(compute_outputs(clone, make_batch(1))[0], clone.get_parameter("2.bias").numpy())
    np.testing.assert_array_equal(
        compute_outputs(module, make_batch(1)), compute_outputs(original.module, make_batch(1))
    )


def test_a_loaded_model_can_be_sent_to_another_process(file):
    loaded = reload_model(make_classifier("blocks"), file)
    expected = loaded.predict(make_images(2))
    assert pickle.loads(pickle.dumps(loaded)).predict(make_images(2)) == expected


def test_a_loaded_model_rejects_another_image_size(file):
    with pytest.raises(ShapeError, match=r"\(batch, 3, 11, 14\)"):
        reload_model(make_classifier("adaptive pooling"), file).module(lamina.zeros(1, 3, 12, 14))


@pytest.mark.parametrize("name", ["mlp", "lenet", "resnet20", "preact-resnet20", "googlenet"])
def test_networks_of_the_zoo_are_stored(name, file):
    module = models.create(name, num_classes=4, in_channels=1).eval()
    loaded = reload_model(Classifier(module, CLASSES, Preprocessing((28, 28), 1)), file)
    images = np.random.default_rng(0).random((1, 1, 28, 28), np.float32)
    np.testing.assert_array_equal(compute_outputs(loaded.module, images), compute_outputs(module, images))


def test_a_process_without_the_class_predicts(file):
    original = make_classifier("shared")
    original.save(file)
    np.save(file.with_name("image.npy"), make_images(1)[0])
    code = "import lamina, numpy; print(lamina.load('.').predict(numpy.load('image.npy')).probability)"
    output = subprocess.run([sys.executable, "-c", code], cwd=file.parent, capture_output=True, check=True).stdout
    assert float(output) == pytest.approx(original.predict(make_images(1)[0]).probability)


def test_a_file_of_format_version_1_still_opens():
    loaded = lamina.load(VERSION_1)
    assert loaded.classes == CLASSES
    expected = np.loadtxt(VERSION_1.with_suffix(".txt"))
    images = np.sin(np.arange(2 * 3 * 11 * 14, dtype=np.float32)).reshape(2, 3, 11, 14)
    np.testing.assert_allclose(compute_outputs(loaded.module, images), expected, rtol=1e-4, atol=1e-5)


def test_dictionaries_load_but_are_not_classifiers(file):
    lamina.save({"epoch": 3, "weight": lamina.ones(2)}, file)
    assert lamina.load(file, map_location="cpu", weights_only=True)["epoch"] == 3
    with pytest.raises(ModelError, match="without a network"):
        load_classifier(file)


def test_missing_models_and_pickles_are_explained(file):
    with pytest.raises(FileNotFoundError, match="no model at"):
        lamina.load(file)
    with pytest.raises(ModelError, match="finished run"):
        lamina.load(file.parent)
    with pytest.raises(ModelError, match="no pretrained weights"):
        lamina.load("lenet")
    file.write_bytes(pickle.dumps({"weight": [1.0]}))
    with pytest.raises(ModelError, match="pickle"):
        lamina.load(file)


def test_a_flipped_byte_or_truncation_is_detected(file):
    make_classifier().save(file)
    content = file.read_bytes()
    for index in range(0, len(content), 97):
        for corrupted in content[:index], content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]:
            file.write_bytes(corrupted)
            with pytest.raises(ModelError):
                lamina.load(file)


def test_a_failed_save_keeps_the_old_file(file):
    class Doubled(lamina.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return lamina.tensor(x.numpy() * 2)

    original = make_classifier()
    original.save(file)
    content = file.read_bytes()
    with pytest.raises(ModelError, match="one class name for each output"):
        Classifier(original.module, ["a", "b"], original.preprocessing).save(file)
    original.module.register_forward_hook(lambda module, inputs, output: Doubled.apply(output))
    with pytest.raises(CaptureError):
        original.save(file)
    assert file.read_bytes() == content and list(file.parent.iterdir()) == [file]


def rewrite_record(file, stored, change):
    record = copy.deepcopy(stored.record)
    change(record)
    safetensors_io.write_file(file, stored.kind, stored.version, stored.arrays, record)
    return file


def find_node(record, op):
    return next(node for node in record["network"]["steps"] if node["op"] == op)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: find_node(r, "conv")["attrs"].update(before=[10**6, 10**6]), "limit"),
        (lambda r: find_node(r, "conv")["attrs"].update(before=[10**6, 10**6], stride=[10**6, 10**6]), "limit"),
        (lambda r: r["preprocessing"].update(size=[10**6, 10**6]), "size"),
        (lambda r: r["network"]["steps"].extend([0] * 200_000), "limit"),
        (lambda r: find_node(r, "relu").update(op="os.system"), "does not have"),
        (lambda r: find_node(r, "relu").update(inputs=[0, 0]), "wrong input count"),
        (lambda r: find_node(r, "relu").update(inputs=[99]), "topological order"),
        (lambda r: find_node(r, "batch_norm")["inputs"].pop(), "wrong input count"),
        (lambda r: find_node(r, "conv")["attrs"].update(groups=1), "channels"),
        (lambda r: find_node(r, "reshape")["attrs"].update(shape=[2**60] * 10**5), "expected tuple"),
        (lambda r: r["classes"].pop(), "classes"),
        (lambda r: r["network"]["call"]["body"][0].update(module=""), "the call of"),
        (
            lambda r: r["network"]["modules"].append({"path": "0.loop", "kind": "A", "same_as": ""}),
            "module tree",
        ),
        (lambda r: r["network"]["modules"].append({"path": "forward", "kind": "A"}), "invalid"),
    ],
)
def test_an_invalid_record_with_a_valid_checksum_is_rejected(change, message, file):
    make_classifier().save(file)
    with pytest.raises(ModelError, match=message):
        lamina.load(rewrite_record(file, safetensors_io.read_file(file, {}), change))


def test_a_newer_format_asks_for_an_upgrade(file):
    safetensors_io.write_file(file, model_file.CLASSIFIER_KIND, model_file.VERSION + 1, {}, {})
    with pytest.raises(ModelError, match="Upgrade"):
        lamina.load(file)


def test_an_elementwise_op_on_an_unsupported_dtype_is_rejected(file):
    make_classifier("activations").save(file)

    def change_dtypes(record):
        for node in record["network"]["steps"]:
            if node["op"] == "number":
                node["attrs"]["dtype"] = "bool"

    with pytest.raises(ModelError, match="input count or dtype"):
        lamina.load(rewrite_record(file, safetensors_io.read_file(file, {}), change_dtypes))


def test_a_file_is_recognized_by_its_content_not_its_suffix(tmp_path):
    lamina.save({"epoch": 3}, tmp_path / "weights.pt")
    make_classifier().save(tmp_path / "model.pth")
    assert lamina.load(tmp_path / "weights.pt") == {"epoch": 3}
    assert lamina.load(tmp_path / "model.pth").classes == CLASSES


def test_an_unreadable_model_does_not_count_as_absent(file, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Permission denied") as raised:
        patch.setattr("os.lstat", deny_access)
        lamina.load(file)
    assert not isinstance(raised.value, FileNotFoundError)
