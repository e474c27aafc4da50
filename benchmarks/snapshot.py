"""Records what a refactoring must not change: kernel counts, buffer donation and output bits.

    python -m benchmarks.snapshot before.json             # writes the file, if it does not exist
    python -m benchmarks.snapshot before.json lenet       # compares with it, for some networks or all

The bits depend on the instruction set, so compare on one machine.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import lamina
from benchmarks.compare.networks import NETWORKS
from benchmarks.compare.runners import build_network, make_random_array


def hash_arrays(arrays):
    return hashlib.sha256(b"".join(np.array(array).tobytes() for array in arrays)).hexdigest()[:16]


def get_addresses(module):
    lamina.synchronize()
    return [parameter._node.value.address for parameter in module.parameters()]


def record_network(name):
    module, shape = build_network(lamina, name), NETWORKS[name].shape
    optimizer = lamina.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9)
    images, labels = make_random_array(shape), np.arange(shape[0]) % 10
    record = {"frozen bits": hash_arrays([lamina.freeze(module)(batch) for batch in (images, images[:1])])}
    with lamina.no_grad(), lamina.profile() as profile:
        record["inference bits"] = hash_arrays([module.eval()(lamina.tensor(images))])
    record["inference kernels"] = len(profile.steps)

    def run_step():
        optimizer.zero_grad()
        lamina.nn.functional.cross_entropy(module.train()(lamina.tensor(images)), lamina.tensor(labels)).backward()
        optimizer.step()

    run_step()
    addresses = get_addresses(module)
    with lamina.profile() as profile:
        run_step()
    record["donated parameters"] = sum(map(int.__eq__, addresses, get_addresses(module), strict=True))
    record["training kernels"] = len(profile.steps)
    with lamina.autocast("cpu"):
        run_step()
    return record | {"training bits": hash_arrays(module.state_dict().values())}


def main():
    path, names = Path(sys.argv[1]), sys.argv[2:] or NETWORKS
    actual = {name: record_network(name) for name in names}
    if not path.exists():
        path.write_text(json.dumps(actual, indent=1))
        return
    expected = json.loads(path.read_text())
    changes = [
        f"{name}, {key}: expected {expected[name][key]}, got {value}"
        for name, record in actual.items()
        for key, value in record.items()
        if value != expected[name][key]
    ]
    sys.exit("\n".join(changes) or None)


if __name__ == "__main__":
    main()
