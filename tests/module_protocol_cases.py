"""Programs that extend `Module` through PyTorch's overrides and hooks. Each takes `lamina` or `torch`."""

import copy


def migrate_old_keys(library):
    class Renamed(library.nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
            if local_metadata.get("version", 1) < 2:
                state_dict[prefix + "weight"] = state_dict.pop(prefix + "kernel").t()
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
            self.loaded_sum = self.weight.sum().item()

    network = library.nn.Sequential(Renamed(2, 1, bias=False))
    old_state = {"0.kernel": library.tensor([[1.0], [2.0]])}
    network.load_state_dict(old_state)
    network.load_state_dict(copy.deepcopy(network.state_dict()))
    return network[0].weight.tolist(), network[0].loaded_sum, list(old_state)


def resize_buffer_and_rename_child_keys(library):
    class Parent(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", library.zeros(1))
            self.new = library.nn.PReLU()

        def _load_from_state_dict(self, state_dict, prefix, *args):
            self.table = library.zeros_like(state_dict[prefix + "table"])
            state_dict[prefix + "new.weight"] = state_dict.pop(prefix + "old.weight")
            super()._load_from_state_dict(state_dict, prefix, *args)

    network = library.nn.Sequential(Parent())
    state = {"0.table": library.ones(3), "0.old.weight": library.ones(1), "0.new.x": library.ones(1), "0": 1}
    keys = network.load_state_dict(state, strict=False)
    return network[0].table.tolist(), network[0].new.weight.tolist(), *keys


def save_extra_state(library):
    class Counter(library.nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "tag"] = "text"

    source, target = library.nn.Sequential(Counter()), library.nn.Sequential(Counter())
    source[0].count = 7
    keys = target.load_state_dict(source.state_dict(), strict=False)
    return dict(source.state_dict()), target[0].count, *keys, target.load_state_dict({}, strict=False).missing_keys


def run_state_hooks(library):
    network, calls = library.nn.Sequential(library.nn.PReLU()), []

    def rename_on_save(module, state, prefix, metadata):
        state[prefix + "slope"] = state.pop(prefix + "weight")

    def rename_on_load(state, prefix, *args):
        state[prefix + "weight"] = state.pop(prefix + "slope") * 2

    network[0].register_state_dict_pre_hook(lambda module, prefix, keep_vars: calls.append(f"save {prefix}"))
    handle = network[0].register_state_dict_post_hook(rename_on_save)
    network[0]._register_load_state_dict_pre_hook(rename_on_load)
    network[0].register_load_state_dict_pre_hook(lambda module, *args: calls.append(type(module).__name__))
    network._register_state_dict_hook(lambda module, state, *args: {**state, "note": "text"})
    network.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    state = network.state_dict()
    network.load_state_dict(state)
    handle.remove()
    return list(state), list(network.state_dict()), network[0].weight.tolist(), calls


def convert_through_apply(library):
    class Anchored(library.nn.PReLU):
        def _apply(self, fn):
            self.anchors = fn(self.anchors)
            return super()._apply(fn)

    layer, class_weights = Anchored(), library.ones(2)
    layer.anchors, parameter = library.ones(2), layer.weight
    layer(-library.ones(1)).sum().backward()
    network = library.nn.Sequential(layer, library.nn.CrossEntropyLoss(class_weights)).double()
    tensors = layer.anchors, parameter, parameter.grad, network[1].weight, class_weights
    is_double = [x.dtype == library.float64 for x in tensors]
    network.to(library.float32)._apply(lambda x: x * 2)
    return is_double, layer.anchors.tolist(), layer.weight is parameter, parameter.tolist(), parameter.grad.tolist()


def use_private_names(library):
    class Tracker(library.nn.Sequential):
        def __init__(self):
            super().__init__(library.nn.ReLU())
            self._hooks, self._named, self._contents = ["handle"], {}, None
            self.append(library.nn.Flatten(0))

        def _register(self):
            raise AssertionError

        _find = _put = _slice = _check_member = _register

    network = Tracker()
    network.scale = library.nn.Parameter(library.ones(1))
    return network(library.tensor([[-1.0, 2.0]])).tolist(), len(network), network.get_parameter("scale").tolist()


EXPECTED_RESULTS = {
    migrate_old_keys: ([[1, 2]], 3, ["0.kernel"]),
    resize_buffer_and_rename_child_keys: ([1, 1, 1], [1], [], ["0", "0.new.x"]),
    save_extra_state: ({"0._extra_state": {"count": 7}, "0.tag": "text"}, 7, [], ["0.tag"], ["0._extra_state"]),
    run_state_hooks: (["0.slope", "note"], ["0.weight", "note"], [0.5], ["save 0.", "PReLU", "save 0."]),
    convert_through_apply: ([True, True, True, True, False], [2, 2], True, [0.5], [-2]),
    use_private_names: ([0, 2], 2, [1]),
}
PYTORCH_PRIVATE_NAMES = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_version", "_apply", "_conv_forward"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_save_to_state_dict", "_load_from_state_dict"),
    *("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *("_register_state_dict_hook", "_register_load_state_dict_pre_hook"),
}
