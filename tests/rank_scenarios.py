"""Scenarios of the distributed tests: `rank_scenarios.py NAME...` calls each `run_NAME`, and pickles its result."""

import copy
import os
import pickle
import random
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

import lamina
from lamina import distributed, nn, optim
from lamina.core import scheduler
from lamina.data import Batches
from lamina.errors import LaminaError
from lamina.nn import functional as F
from lamina.nn.parallel import DistributedDataParallel
from lamina.training import run_training
from lamina.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_band_images(count):
    labels = np.arange(count) % 3
    images = np.random.default_rng(count).integers(0, 90, (count, 8, 8), np.uint8)
    images[np.arange(count), 2 * labels] += 150
    return images, labels


def build_network(norm=False):
    lamina.manual_seed(distributed.get_rank())  # the initial weights differ, and rank 0's must be broadcast
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4) if norm else nn.Identity(), nn.Tanh(), nn.Dropout2d(0.2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, 3)),
    )


def copy_weights(module):
    return {name: np.array(values) for name, values in module.state_dict().items()}


def train_network(out, norm=False, **options):
    data = {"train": make_band_images(40), "validation": make_band_images(2), "test": make_band_images(17)}
    defaults = {
        "epochs": 3,
        "batch_size": 11,
        "optimizer": "sgd",
        "mixup": 0.4,
        "shift": 1,
        "color": 0.2,
        "cutout": 0.3,
    }
    with mock.patch("lamina.training.run.write_report"):  # which would take most of the time
        result = run_training(data, model=build_network(norm), out=out, quiet=True, **defaults | options)
    return {"weights": copy_weights(result.classifier.module), "losses": result.evaluation.losses, **result.summary}


def run_cached_activations():
    """The ranks divide an odd number of chunks, and rank 1 can store none of them."""
    data = {"train": make_band_images(40), "validation": make_band_images(1)}
    options = {"model": "resnet18", "freeze": "body", "views": 3, "epochs": 3, "optimizer": "sgd"}
    with ExitStack() as patches:
        patches.enter_context(mock.patch("lamina.training.run.write_report"))
        if distributed.get_rank() == 1:
            patches.enter_context(mock.patch("lamina.data.batches._MAX_CACHE_BYTES", 0))
            patches.enter_context(mock.patch.dict(os.environ, LAMINA_IMAGE_CACHE_GB="0"))
        result = run_training(data, out="cached", quiet=True, **options)
    return {"weights": copy_weights(result.classifier.module.fc)}


@contextmanager
def call_at_batch(batch_index, action, rank=1):
    """The first batch is the report's. Each epoch then has four to train on."""
    original, calls = Batches.batch, iter(range(10**6))

    def make_batch(*arguments):
        if next(calls) == batch_index and distributed.get_rank() == rank:
            action()
        return original(*arguments)

    with mock.patch.object(Batches, "batch", make_batch):
        yield


def call_or_format_error(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (LaminaError, KeyboardInterrupt, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"


def make_dataset(count):
    images, labels = make_band_images(count)
    return TensorDataset(lamina.tensor(images[:, None] / np.float32(255)), lamina.tensor(labels))


def run_custom_loop(norm=False):
    """Batches of 11, 11 and 1 images, the last too few for a second rank. Gradients are clipped."""
    net = DistributedDataParallel(build_network(norm))
    optimizer, plans = optim.SGD(net.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(4):
        for images, labels in distributed.shard(DataLoader(make_dataset(23), 11, shuffle=True)):
            optimizer.zero_grad()
            F.cross_entropy(net(images + 0.1 * lamina.randn_like(images)), labels).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        plans.append(set(scheduler._plans))
    return {"weights": copy_weights(net), "new plans": len(plans[-1] - plans[-2])}


def measure_running_means():
    """Unlike the variance, the mean over uneven shards is the whole batch's."""
    net = DistributedDataParallel(build_network(norm=True))
    for images, labels in distributed.shard([make_dataset(11).tensors]):
        F.cross_entropy(net(images), labels).backward()
    measured = train_network("measured", norm=True, epochs=1, lr=1e-12)["weights"]["1.running_mean"]
    return {"weights": {"stepped": net.module[1].running_mean.numpy(), "measured": measured}}


class Branches(nn.Module):
    def __init__(self):
        self.always, self.first_only, self.never = (nn.Linear(64, 3) for _ in range(3))

    def forward(self, x):
        y = self.always(x.flatten(1))
        return {"logits": y if distributed.get_rank() else y + 0 * self.first_only(x.flatten(1))}


def run_pytorch_idioms():
    """As PyTorch scripts do it: a sampler, accumulation without exchange, and parameters that go unused."""
    distributed.init_process_group("gloo")
    lamina.manual_seed(0)
    net, data, ranks = DistributedDataParallel(Branches()), make_dataset(24), distributed.get_world_size()
    optimizer = optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1)
    for step, (images, labels) in enumerate(DataLoader(data, 6 // ranks, sampler=DistributedSampler(data))):
        with nullcontext() if step % 2 else net.no_sync():
            F.cross_entropy(net(images)["logits"], labels).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return {"weights": copy_weights(copy.deepcopy(net))}


def accumulate_uneven_batches():
    """Batches of 7, 7, 5 and 1 rows, shuffled by NumPy and `random`, make one step."""
    random.seed(distributed.get_rank())
    np.random.seed(distributed.get_rank())
    net, data = DistributedDataParallel(build_network()), make_dataset(20)
    net.module.register_buffer("last_rank", lamina.zeros(1))

    def iterate_batches():
        for indices in np.split(np.random.permutation(random.sample(range(20), 20)), [7, 14, 19]):
            yield data[lamina.tensor(indices)]

    for step, (images, labels) in enumerate(distributed.shard(iterate_batches())):
        net.module.last_rank.fill_(distributed.get_rank())
        with nullcontext() if step == 3 else net.no_sync():
            F.cross_entropy(net(images), labels).backward()
    optim.SGD(net.parameters(), lr=1).step()
    return {"weights": copy_weights(net)}


def get_ranks_in_worker():
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: (distributed.get_rank(), distributed.get_world_size()))
    return next(iter(loader))


def run_collectives():
    rank, results = distributed.get_rank(), {}
    for op in distributed.ReduceOp:
        distributed.all_reduce(value := lamina.tensor(rank + 1.0), op)
        results[op.name] = value.item()
    distributed.broadcast(value := lamina.tensor([[rank, 7]]), src=distributed.get_world_size() - 1)
    distributed.all_gather_object(local_ranks := [], distributed.get_local_rank())
    distributed.broadcast_object_list(names := [f"rank {rank}"])
    return results | {
        "last": value.tolist(),
        "local_ranks": local_ranks,
        "names": names,
        "threads": lamina.get_num_threads(),
    }


def run_training_cases():
    return {
        "plain": train_network("plain"),
        "few images": train_network("few", batch_size=3, epochs=1),
        "early": train_network("early", epochs=20, patience=1, lr=0.3),
        "cached": run_cached_activations(),
        "loop": run_custom_loop(),
        "idioms": run_pytorch_idioms(),
        "accumulation": accumulate_uneven_batches(),
        "worker": get_ranks_in_worker(),
        "running means": measure_running_means(),
        "collectives": run_collectives(),
    }


def run_batch_norm():
    return {
        "plain": train_network("norm", norm=True, optimizer="muon"),
        "few images": train_network("norm-few", norm=True, batch_size=3, epochs=1),
        "timed": train_network("timed", norm=True, epochs=None, time=1),
        "loop": run_custom_loop(norm=True),
    }


def run_failures():
    """In sequence, since the process group stays usable after an error that reaches all ranks."""
    rank, results = distributed.get_rank(), {}
    with call_at_batch(7, lambda: 1 / 0):
        results["bug"] = call_or_format_error(train_network, "bug")
    with call_at_batch(2, lambda: signal.raise_signal(signal.SIGINT)):
        results["ctrl-c"] = call_or_format_error(train_network, "ctrl-c")
    with mock.patch("lamina.training.checkpoint.save", side_effect=OSError(28, "No space left on device")):
        results["disk"] = call_or_format_error(train_network, "disk")
    results["options"] = call_or_format_error(train_network, "options", seed=rank)
    results["data"] = call_or_format_error(
        run_training, make_band_images(30 + rank), model=build_network(), out="data", quiet=True
    )
    results["networks"] = call_or_format_error(DistributedDataParallel, nn.Linear(2, 2 + rank))
    results["order"] = call_or_format_error(list, distributed.shard([np.roll(np.arange(4), rank)]))
    results["length"] = call_or_format_error(list, distributed.shard([np.arange(4)] * (1 + rank)))
    results["sizes"] = call_or_format_error(distributed.all_reduce, lamina.zeros(2 + rank))
    return results


def run_killed():
    with call_at_batch(7, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        train_network("killed")


def run_resumed():
    return {name: train_network(name, resume=True) for name in ("bug", "ctrl-c", "disk", "killed")}


def run_raises():
    if distributed.get_rank():
        raise OSError("only here")
    distributed.barrier()


def run_raises_before_joining():
    if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
        raise OSError("too early")


def run_exits():
    if not distributed.get_rank():
        sys.exit()
    train_network("exits")


def run_fails_while_another_is_busy():
    distributed.barrier()
    sleeping, failing = call_at_batch(2, lambda: time.sleep(600), rank=0), call_at_batch(2, lambda: 1 / 0)
    with mock.patch("lamina.distributed.mpi.TIMEOUT_SECONDS", 0.2), sleeping, failing:
        train_network("busy")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        results = pickle.dumps(globals()[f"run_{name}"]())
        Path(f"{name}-{distributed.get_rank()}.pickle").write_bytes(results)
