import re

import pytest
from module_protocol_cases import EXPECTED_RESULTS, PYTORCH_PRIVATE_NAMES

import lamina
from lamina import models, nn
from lamina.errors import ModelError


@pytest.mark.parametrize("program", EXPECTED_RESULTS)
def test_overrides_and_hooks(program):
    assert program(lamina) == EXPECTED_RESULTS[program]


def test_private_names_are_pytorchs_or_reserved():
    values = [value for package in (nn, nn.parallel, models) for value in vars(package).values()]
    classes = [value for value in values if isinstance(value, type) and issubclass(value, nn.Module)]
    names = {name for owner in (*classes, *models.create("resnet20").modules()) for name in dir(owner)}
    assert {name for name in names if re.match(r"_(?!_|lamina_)", name)} == PYTORCH_PRIVATE_NAMES


@pytest.mark.parametrize("raises", [False, True])
def test_a_failed_load_rolls_back_what_an_override_changed(raises):
    class Resizing(nn.PReLU):
        def _load_from_state_dict(self, state, prefix, metadata, strict, missing_keys, unexpected_keys, error_msgs):
            self.weight.data = lamina.zeros(3)
            self.register_buffer("added", lamina.zeros(1))
            self.num_parameters = 3
            if raises:
                raise KeyError("unknown format")
            error_msgs.append("unknown format")

    network = nn.Sequential(nn.PReLU(), Resizing())
    network.register_buffer("expanded", lamina.ones(1).expand(2), persistent=False)
    live_state = network.state_dict()
    with pytest.raises(KeyError if raises else ModelError, match="unknown format"):
        network.load_state_dict({"0.weight": lamina.ones(1)}, strict=False)
    assert {key: x.tolist() for key, x in network.state_dict().items()} == {"0.weight": [0.25], "1.weight": [0.25]}
    assert network[1].num_parameters == 1 and not hasattr(network[1], "added")
    nn.init.zeros_(network[1].weight)
    assert live_state["1.weight"].tolist() == [0]


def test_versions_survive_a_file(tmp_path):
    class Versioned(nn.PReLU):
        _version = 3

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
            self.loaded_version = local_metadata.get("version")
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    network = nn.Sequential(Versioned())
    lamina.save({"model": network.state_dict()}, tmp_path / "state.safetensors")
    network.load_state_dict(lamina.load(tmp_path / "state.safetensors")["model"])
    assert network[0].loaded_version == 3


def test_loading_can_swap_arrays_that_share_the_modules_memory():
    norm = nn.LayerNorm(1)
    arrays = {"weight": norm.bias.detach().numpy(), "bias": norm.weight.detach().numpy()}
    norm.load_state_dict(arrays)
    assert (norm.weight.item(), norm.bias.item()) == (0, 1)
    with pytest.raises(ModelError, match="bias"):
        norm.load_state_dict({"weight": lamina.full((1,), 5.0)})
    assert norm.weight.item() == arrays["bias"].item() == 0
