import pytest

import lamina
from lamina import nn


def get_child_types(container):
    return [(name, type(child).__name__) for name, child in container.named_children()]


@pytest.mark.parametrize("make_container", [lambda layers: nn.Sequential(*layers), nn.ModuleList])
def test_editing_a_list_renumbers_its_keys(make_container):
    layers = make_container([nn.ReLU(), nn.Tanh()])
    layers.insert(1, nn.SiLU())
    layers += [nn.ELU()]
    layers[-1] = nn.GELU()
    assert isinstance(layers.pop(0), nn.ReLU)
    assert get_child_types(layers) == [("0", "SiLU"), ("1", "Tanh"), ("2", "GELU")]
    assert type(layers[1:]) is type(layers) and len(layers[1:]) == 2 and not hasattr(layers, "3")
    with pytest.raises(IndexError):
        layers[3]
    with pytest.raises(TypeError, match="must be a Module"):
        layers.append(lamina.relu)


@pytest.mark.parametrize(("argument", "remedy"), [([nn.ReLU()], r"Sequential\(\*layers\)"), (nn.ReLU, r"ReLU\(")])
def test_invalid_sequential_arguments_name_the_remedy(argument, remedy):
    with pytest.raises(TypeError, match=remedy):
        nn.Sequential(argument)


def test_a_sequential_with_names():
    net = nn.Sequential({"first": nn.Tanh(), "second": nn.ReLU()})
    net[0] = nn.Sigmoid()
    assert get_child_types(net) == [("first", "Sigmoid"), ("second", "ReLU")] and net.second is net[1]
    assert net(lamina.zeros(1)).item() == 0.5


def test_appending_to_a_slice_loses_no_layer():
    tail = nn.Sequential(nn.ReLU(), nn.Tanh(), nn.SiLU())[1:].append(nn.ELU())
    assert get_child_types(tail) == [("1", "Tanh"), ("2", "SiLU"), ("3", "ELU")]


def test_a_dictionary_of_modules():
    heads = nn.ModuleDict({"b": nn.Linear(1, 1, bias=False)})
    heads["a"] = nn.Linear(1, 2, bias=False)
    assert list(heads.state_dict()) == ["b.weight", "a.weight"] and heads.a is heads["a"]
    del heads["b"]
    assert "b" not in heads and list(heads.keys()) == ["a"]


def test_containers_of_parameters():
    scales = nn.ParameterList([lamina.ones(2)]).append(nn.Parameter(lamina.ones(3)))
    named = nn.ParameterDict({"gain": lamina.ones(1)})
    net = nn.ModuleList([scales, named])
    assert [(name, p.requires_grad) for name, p in net.named_parameters()] == [
        ("0.0", True),
        ("0.1", True),
        ("1.gain", True),
    ]
    assert scales[-1].shape == (3,)
