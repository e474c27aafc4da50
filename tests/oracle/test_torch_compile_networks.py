"""Unmodified networks of other libraries through the `torch.compile` back end."""

import copy

import pytest
import torch
from torch import nn
from torch_compile_checks import assert_matches_eager, assert_tensors_match, compile_model


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def create_network(library, name):
    package = pytest.importorskip(library)
    if library == "timm":
        return package.create_model(name, num_classes=10, drop_rate=0.2, drop_path_rate=0.2)
    if library == "torchvision":
        return package.models.get_model(name, num_classes=10)
    return package.Unet(name, encoder_weights=None, classes=3)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("torchvision", "resnet18"),
        ("torchvision", "mobilenet_v3_small"),
        ("timm", "resnet10t"),
        ("timm", "tf_efficientnet_lite0"),
        ("timm", "convnext_atto"),
        ("segmentation_models_pytorch", "resnet18"),
    ],
)
def test_training_and_inference_match_in_one_partition(library, name):
    model, images = create_network(library, name), torch.randn(4, 3, 64, 64)
    # Rounding can move a ReLU's input across zero, which changes gradients by far more than outputs.
    assert assert_matches_eager(model, images, gradient_tolerance=1e-2).partition_count == 1
    with torch.no_grad():
        explanation = assert_matches_eager(model.eval(), images)
    assert (explanation.partition_count, explanation.fallbacks) == (1, [])


def test_a_lightning_trainer_reaches_eager_pytorchs_weights():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network, self.grad_fn_names = network, set()

        def training_step(self, batch):
            logits = self.network(batch[0])
            self.grad_fn_names.add(logits.grad_fn.name())
            return nn.functional.cross_entropy(logits, batch[1])

        def validation_step(self, batch):
            self.log("loss", nn.functional.cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    network = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Dropout(), nn.Linear(8 * 6 * 6, 3)
    )
    dataset = torch.utils.data.TensorDataset(torch.randn(20, 3, 8, 8), torch.randint(3, (20,)))
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)  # the last batch is smaller
    modules, results = [Classifier(compile_model(copy.deepcopy(network))), Classifier(network)], []
    for module in modules:
        torch.manual_seed(0)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, gradient_clip_val=1, logger=False, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(module, loader, loader)
        results.append([trainer.callback_metrics["loss"], *module.state_dict().values()])
    assert modules[0].grad_fn_names == {"LaminaPartitionBackward"}
    assert_tensors_match(*results)
