import copy
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import lamina
from lamina import analysis, models, nn
from lamina.core.scheduler import capture_scope
from lamina.errors import ModelError, SettingsError, ShapeError
from lamina.models.base import get_end_layer

PUBLISHED_COUNTS = {
    "lenet": 61_706,
    "dannet": 76_040,
    "alexnet": 61_100_840,
    "zfnet": 62_357_608,
    "vgg11": 132_863_336,
    "vgg13-bn": 133_053_736,
    "vgg16": 138_357_544,
    "vgg19-bn": 143_678_248,
    "googlenet": 6_624_904,
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "resnext50_32x4d": 25_028_904,
    "densenet121": 7_978_856,
    "mobilenetv3_large_100": 5_483_032,
    "mobilenetv4_conv_small": 3_774_024,
    "efficientnet_b3": 12_233_232,
    "tf_efficientnetv2_b0": 7_139_704,
    "convnext_atto": 3_695_520,
    "convnext_tiny": 28_589_128,
    "resnet20": 269_722,
    "plain20": 269_722,
}
MODERN_NAMES = ["mobilenetv3_small_100", "mobilenetv4_conv_small", "efficientnet_b0", "convnext_atto", "densenet121"]


@pytest.mark.parametrize(("name", "count"), PUBLISHED_COUNTS.items())
def test_parameter_counts(name, count):
    assert models.describe(name).parameters == count


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("alexnet", "features.10.weight", (256, 256, 3, 3)),
        ("alexnet", "classifier.1.weight", (4096, 9216)),
        ("vgg16", "classifier.3.weight", (4096, 4096)),
        ("vgg16-bn", "features.41.running_var", (512,)),
        ("googlenet", "inception4e.branch3.1.conv.weight", (128, 32, 3, 3)),
        ("googlenet", "inception3a.branch4.1.bn.bias", (32,)),
        ("resnet50", "layer1.0.downsample.0.weight", (256, 64, 1, 1)),
    ],
)
def test_keys_are_torchvisions(name, key, shape):
    assert models.create(name).state_dict()[key].shape == shape


@pytest.mark.parametrize("name", models.names())
@capture_scope()  # Only shapes are read, so no arithmetic need run.
def test_shapes_for_other_channels_classes_and_sizes(name):
    architecture = models.describe(name)
    network, least = models.create(name, num_classes=7, in_channels=2).eval(), architecture.least_size
    for size in (least, least), architecture.input_shape[1:], (least + 13, least + 40):
        assert network.logits(lamina.zeros(3, 2, *size)).shape == (3, 7)
    assert get_end_layer(network, "head")[1].weight.shape[0] == 7
    if least > 1:
        with pytest.raises(ShapeError, match=f"at least {least}x{least} pixels"):
            network(lamina.zeros(3, 2, least - 1, least))


@pytest.mark.parametrize("name", ["lenet", "lenet-gap", "alexnet", "zfnet", "vgg-small", "vgg11", "googlenet"])
@capture_scope()
def test_an_image_below_the_minimum_size_fails(name):
    network = models.create(name, in_channels=1).eval()
    with pytest.raises(ShapeError):
        network.logits(lamina.zeros(1, 1, network.least_size - 1, network.least_size - 1))


@pytest.mark.parametrize("name", ["mlp", "lenet", "lenet-gap", "dannet", "vgg-small", "resnet20", "preact-resnet20"])
def test_every_parameter_gets_a_gradient(name):
    lamina.manual_seed(0)
    network = models.create(name, in_channels=1)
    size = max(network.least_size, 8)
    lamina.nn.CrossEntropyLoss()(network(lamina.randn(4, 1, size, size)), lamina.tensor([0, 1, 2, 3])).backward()
    assert all(0 < np.abs(parameter.grad.numpy()).max() < np.inf for parameter in network.parameters())


@pytest.mark.parametrize(("shape", "remedy"), [((28, 28), "unsqueeze"), ((2, 28, 28, 1), "permute")])
def test_a_wrong_layout_gets_its_remedy(shape, remedy):
    with pytest.raises(ShapeError, match=f"^LeNet .*{remedy}"):
        models.create("lenet")(lamina.zeros(shape))


@capture_scope()
def test_dropping_a_resnets_last_two_children_leaves_its_maps():
    trunk = lamina.nn.Sequential(*list(models.create("resnet18").children())[:-2])
    assert trunk(lamina.zeros(2, 3, 224, 224)).shape == (2, 512, 7, 7)


def test_names_as_people_spell_them():
    assert [models.describe(name).name for name in ("ResNet-18", "vgg16_bn", "resnet18.a1_in1k")] == [
        "resnet18",
        "vgg16-bn",
        "resnet18",
    ]
    assert models.pretrained_weights("resnet18").repository == "timm/resnet18.tv_in1k"
    assert models.pretrained_weights("resnet18.a1_in1k").interpolation == "bicubic"
    assert not models.is_known("resnet18.safetensors")


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("resnet19", {}, ModelError, "Did you mean .*resnet18"),
        ("transformer", {}, ModelError, "The models are mlp, lenet"),
        ("resnet18.best", {"pretrained": True}, ModelError, "resnet18.tv_in1k, resnet18.a1_in1k;"),
        ("lenet", {"pretrained": True}, ModelError, "vgg16.tv_in1k"),
        ("resnet18.a1_in1k", {}, SettingsError, "pretrained=True"),
        ("lenet", {"num_classes": 0}, SettingsError, "num_classes"),
    ],
)
def test_mistakes(name, options, error, message):
    with pytest.raises(error, match=message):
        models.create(name, **options)


def test_imagenet_classes_are_distinct():
    classes = models.imagenet_classes()
    assert len({name.lower() for name in classes}) == 1000 and (classes[0], classes[999]) == ("tench", "toilet tissue")


def save_network(tmp_path, name, **options):
    network = models.create(name, **options).eval()
    save_file({key: value.numpy() for key, value in network.state_dict().items()}, tmp_path / "weights.safetensors")
    return network, tmp_path / "weights.safetensors"


def test_a_file_brings_its_own_channels_and_classes_and_others_get_a_fresh_head(tmp_path):
    source, path = save_network(tmp_path, "lenet", in_channels=2, num_classes=4)
    for key, value in models.create("lenet", pretrained=str(path)).state_dict().items():
        np.testing.assert_array_equal(value.numpy(), source.state_dict()[key].numpy())
    other = models.create("lenet", pretrained=path, num_classes=6)
    assert other.head.weight.shape == (6, 84) and other.head.weight.detach().numpy().std() > 0.01
    assert other.classifier[0].weight.tolist() == source.classifier[0].weight.tolist()


@pytest.mark.parametrize("name", ["mlp", "lenet"])
@pytest.mark.parametrize("channels", [1, 2, 4])
def test_an_adapted_stem_gives_the_same_output_for_gray_images(tmp_path, name, channels):
    source, path = save_network(tmp_path, name, in_channels=3)
    adapted, gray = models.create(name, pretrained=path, in_channels=channels), lamina.randn(2, 1, 28, 28)
    with lamina.no_grad():
        ours, theirs = adapted(lamina.cat([gray] * channels, 1)), source(lamina.cat([gray] * 3, 1))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)


def test_bad_weights_files(tmp_path):
    _, path = save_network(tmp_path, "resnet20")
    (tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-9])
    (tmp_path / "weights.pth").write_bytes(pickle.dumps({}))
    (tmp_path / "loop.safetensors").symlink_to("loop.safetensors")
    for name, file, message in [
        ("lenet", path, "does not hold weights for lenet"),
        ("resnet32", path, "Missing keys: layer1.3.conv1.weight"),
        ("resnet20", tmp_path / "cut.safetensors", "damaged"),
        ("resnet20", tmp_path / "absent.safetensors", "no weights file"),
        ("resnet20", tmp_path / "loop.safetensors", "Cannot read"),
        ("resnet20", tmp_path / "weights.pth", "pickle"),
    ]:
        with pytest.raises(ModelError, match=message):
            models.create(name, pretrained=file)


def test_a_weights_file_is_recognized_by_content(tmp_path):
    lamina.save((source := models.create("lenet")).state_dict(), tmp_path / "w.pt")
    assert models.create("lenet", pretrained=tmp_path / "w.pt").head.weight.tolist() == source.head.weight.tolist()


@pytest.mark.parametrize("name", ["mlp", "lenet", "alexnet", "vgg-small", "vgg11", "googlenet", "resnet18"])
@capture_scope()
def test_assigning_to_head_replaces_the_last_layer(name):
    network = models.create(name, in_channels=1).eval()
    keys = list(network.state_dict())
    network.head = replacement = nn.Linear(network.head.in_features, 3)
    assert network.head is replacement and list(network.state_dict()) == keys
    assert network(lamina.zeros(2, 1, 64, 64)).shape == (2, 3)


@capture_scope()
def test_an_assigned_head_or_stem_is_replaced_whole_by_the_next_assignment():
    network = models.create("resnet20").eval()
    network.stem = nn.Conv2d(5, 16, 3)
    for head in nn.Sequential(nn.Dropout(), nn.Linear(64, 4)), nn.Identity(), nn.Linear(64, 2):
        network.head = head
        assert network.head is head and network.fc is head
    duplicate = copy.deepcopy(network)
    assert duplicate.head is duplicate.fc and duplicate(lamina.zeros(1, 5, 8, 8)).shape == (1, 2)


def test_head_follows_fc_and_ignores_layers_added_later():
    network = models.create("resnet20")
    network.set_submodule("head", nn.Linear(64, 2))
    network.fc = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 3))
    network.auxiliary = nn.Linear(64, 1)
    assert network.head is network.fc[1]


def test_ambiguous_or_invalid_head_assignments_raise():
    network = models.create("resnet20")
    with pytest.raises(TypeError, match="must be a Module"):
        network.head = None
    network.fc = nn.Identity()
    with pytest.raises(AttributeError, match="Assign to 'fc'"):
        network.head = nn.Linear(64, 2)


@pytest.mark.parametrize("base", [models.Network, models.SmallResNet])
def test_a_subclass_can_have_children_named_stem_and_head(base):
    class Custom(base):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.Flatten(), nn.Linear(8, 5))
            self.add_module("stem", nn.Conv2d(1, 2, 3))

        def logits(self, images):
            return self.head(self.stem(images))

    network = Custom()
    assert network(lamina.zeros(1, 1, 4, 4)).shape == (1, 5)
    assert {"head.1.weight", "stem.weight"} <= network.state_dict().keys()


@pytest.mark.parametrize("name", models.names())
def test_every_relu_is_in_place(name):
    assert all(module.inplace for module in models.create(name).modules() if isinstance(module, nn.ReLU))


@pytest.mark.parametrize("block_type", [nn.BasicBlock, nn.Bottleneck, nn.PreActBlock, nn.PreActBottleneck])
def test_blocks_do_not_modify_their_input_when_batch_norm_is_removed(block_type):
    block, x = block_type(4, 4 // block_type.expansion), lamina.full((2, 4, 3, 3), -1.0)
    block.bn1 = nn.Identity()
    block(x)
    assert (x == -1).all()


def test_analysis_reports_batch_norm_output_before_the_in_place_ops():
    network, x = models.create("resnet20").eval(), lamina.randn(3, 8, 8)
    block = network.layer1[0]
    with lamina.no_grad():
        stem_output = network.bn1(network.conv1(x[None]))
        block_output = block.bn2(block.conv2(block.bn1(block.conv1(stem_output.relu())).relu()))
    for layer, expected in ("bn1", stem_output), ("layer1.0.bn2", block_output):
        np.testing.assert_allclose(analysis.activation_maps(network, x, layer).values, expected[0].numpy(), atol=1e-4)


@pytest.mark.parametrize(
    "name", ["lenet", "alexnet", "vgg11-bn", "googlenet", "resnet18", "preact-resnet20", *MODERN_NAMES]
)
@capture_scope()
def test_each_declared_stage_has_a_lower_resolution_than_the_one_before(name):
    network, heights = models.create(name, in_channels=1).eval(), []
    for path in network.get_stage_paths():
        network.get_submodule(path).register_forward_hook(lambda _, __, output: heights.append(output.shape[2]))
    network(lamina.zeros(1, 1, 96, 96))
    assert len(heights) >= 3 and heights == sorted(set(heights), reverse=True)


def test_macs_are_those_of_the_summary():
    assert models.describe("mobilenetv3_small_100").macs == lamina.summary("mobilenetv3_small_100").macs


def test_convnext_has_containers_named_stem_and_head(tmp_path):
    source, path = save_network(tmp_path, "convnext_atto", num_classes=4)
    network = models.create("convnext_atto", pretrained=path, num_classes=6, in_channels=1)
    assert network.head.fc.out_features == 6 and network.stem[0].in_channels == 1
    assert network.head.norm.weight.tolist() == source.head.norm.weight.tolist()


def test_drop_rates_reach_every_residual_branch():
    network = models.create("convnext_atto").set_drop_rates(0.3, stochastic_depth=0.12)
    rates = [module.p for module in network.modules() if isinstance(module, nn.StochasticDepth)]
    assert network.head.drop.p == 0.3 and rates == pytest.approx([0.01 * number for number in range(1, 13)])
    with pytest.raises(SettingsError, match="no layer"):
        models.create("resnet20").set_drop_rates(0, stochastic_depth=0.1)


@pytest.mark.parametrize(("mode", "expected"), [("row", {0, 4}), ("batch", None)])
def test_stochastic_depth_drops_whole_samples(mode, expected):
    layer, ones = nn.StochasticDepth(0.75, mode), lamina.ones(200, 3, 2, 2)
    values = layer(ones).numpy().reshape(200, -1)
    assert (values == values[:, :1]).all() and set(values[:, 0]) in ([expected] if expected else [{0}, {4}])
    assert layer.eval()(ones) is ones
