"""The trained model that a run continues from, and the images that it was trained on."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from lamina import models
from lamina.capture.head import find_weighted_layers, resize_head
from lamina.core import no_grad, zeros
from lamina.data import DataLike, Preprocessing, Samples, open_data
from lamina.data.fingerprints import compute_fingerprints
from lamina.data.names import find_common_directory
from lamina.distributed.launcher import get_process_group
from lamina.errors import LaminaError, ModelError, SettingsError, ShapeError
from lamina.filesystem import expand_user_path, path_exists
from lamina.formatting import format_names
from lamina.graph import Array
from lamina.models.registry import is_unet
from lamina.nn import Module
from lamina.nn.state_dict import StateDictError
from lamina.tasks.base import Task
from lamina.tasks.loading import load, load_predictor
from lamina.tasks.predictor import Predictor
from lamina.tasks.regression.regressor import Regression
from lamina.training.data_setup import open_training_data
from lamina.training.run_directory import RunDirectory
from lamina.training.settings import COMPACT, USER_DATA, USER_MODULE, Settings


@dataclass(frozen=True)
class Parent:
    """A trained network, with what its descendants inherit."""

    module: Module
    task: Task
    output_names: tuple[str, ...] | None
    """None if the trained network is only a submodule."""
    preprocessing: Preprocessing | None
    """None if the user has changed the network's input, such as by a new first layer."""
    training_fingerprints: Array | None
    """Of the images that it and its ancestors trained on; None if unknown."""


def resolve_model_path(model: str | os.PathLike[str]) -> str:
    """Makes the path of a run or a model file absolute. A string that is a model name stays, even if a file has it."""
    name = os.fspath(model)
    if isinstance(model, str) and (name in ("", COMPACT, USER_MODULE) or models.is_known(name) or is_unet(name)):
        return name
    path = expand_user_path(name)
    is_path = path.name != name or path.suffix == ".safetensors" or path_exists(path)
    return os.path.realpath(path) if is_path else name


def is_model_path(model: str | None) -> bool:
    """Whether a resolved `model` setting is a path and not a name."""
    return Path(model or "").is_absolute()


def find_parent(
    settings: Settings, data: DataLike, module: Module | None, resumed: RunDirectory | None, has_checkpoint: bool
) -> Parent | None:
    """Returns the model that the run continues from, if any.

    A `resumed` run uses its own copy: the original may be gone, and a module's metadata may be from this very run.
    """
    process_group = get_process_group()
    inherited = None if module is None else _read_module_metadata(module)
    if resumed and (initial := process_group.run_on_rank_zero(lambda: _load_initial_model(resumed))):
        names = inherited.output_names if inherited else None
        return initial if module is None else replace(initial, module=module, output_names=names)
    if has_checkpoint and not is_model_path(settings.model):
        return None
    return process_group.run_on_rank_zero(lambda: _load_parent(settings, data)) if module is None else inherited


def _read_module_metadata(module: Module) -> Parent | None:
    for member in module.modules():
        if metadata := vars(member).get("_predictor_metadata"):
            output_names = metadata.task.output_names if member is module else None
            preprocessing = metadata.preprocessing if _reads_input(module, member, metadata.preprocessing) else None
            return Parent(module, metadata.task, output_names, preprocessing, metadata.training_fingerprints)
    return None


def _reads_input(module: Module, member: Module, preprocessing: Preprocessing) -> bool:
    """Whether `module` accepts inputs from `preprocessing`, and its first weighted layer is inside `member`."""
    try:
        layers = find_weighted_layers(module, (preprocessing.channels, *preprocessing.size))
    except ShapeError:
        return False
    return set(layers[:1]) <= set(member.modules())


def _make_parent(predictor: Predictor[Any, Any], fingerprints: Array | None) -> Parent:
    return Parent(predictor.module, predictor.task, predictor.task.output_names, predictor.preprocessing, fingerprints)


def _load_initial_model(run: RunDirectory) -> Parent | None:
    if not path_exists(run.initial_model):
        return None
    predictor = load_predictor(run.initial_model)
    return _make_parent(predictor, predictor.training_fingerprints)


def _load_parent(settings: Settings, data: DataLike) -> Parent | None:
    if is_model_path(settings.model):
        if settings.weights:
            raise SettingsError(f"model={settings.model!r} has its own weights. Leave out weights, or name a model.")
        predictor = load_predictor(path := str(settings.model))
    elif settings.weights and path_exists(settings.weights):
        predictor = load(path := settings.weights)
    else:
        return None
    if not isinstance(predictor, Predictor):  # a plain state dict
        return None
    fingerprints = predictor.training_fingerprints
    if fingerprints is None:
        splits = open_training_data(data, settings).parts.values()
        fingerprints = recover_training_fingerprints(path, *splits, match_array_rows=True)
    return _make_parent(predictor, fingerprints)


def build_from_parent(parent: Parent, settings: Settings, preprocessing: Preprocessing) -> Module:
    """Returns the parent's module or, if `settings.model` is a model name, that network with the parent's weights."""
    name, class_name = settings.model, type(parent.module).__name__
    mismatch = f"{settings.weights} holds a {class_name} that is not {name}. Give it as --model, without --weights."
    if name and models.is_known(name):
        network = models.create(name, num_classes=len(parent.output_names or ()), in_channels=preprocessing.channels)
        try:
            network.load_state_dict(parent.module.state_dict())
        except StateDictError as error:
            raise ModelError(f"{mismatch}\n{error.problems}") from error
        return network
    if name == COMPACT and class_name != "Compact":
        raise ModelError(mismatch)
    if name != USER_MODULE and parent.preprocessing and preprocessing.size != parent.preprocessing.size:
        height, width = parent.preprocessing.size
        raise SettingsError(
            f"The saved model takes {width}x{height} images, not size={settings.size}. Leave out --size or, for a "
            "built-in model, use --model NAME --weights RUN_OR_FILE."
        )
    return parent.module


def inherit_output_scale(task: Task, parent: Parent) -> Task:
    """A regressor that outputs its targets' own units, as an ONNX export does, is not made to standardize them."""
    if not (isinstance(task, Regression) and isinstance(parent.task, Regression)):
        return task
    if parent.output_names != task.output_names or any(parent.task.mean) or set(parent.task.std) != {1}:
        return task
    return replace(task, mean=parent.task.mean, std=parent.task.std)


def match_head_to_task(network: Module, parent: Parent, preprocessing: Preprocessing, task: Task) -> None:
    """Keeps the head's rows by output name, drops those of absent names, and adds zero rows for new ones."""
    if parent.output_names in (None, task.output_names):
        return
    shape = (preprocessing.channels, *preprocessing.size)
    with no_grad():
        output_shape = network.eval()(zeros(2, *shape)).shape
    # Any other shape means that the user has replaced the head.
    if parent.output_names and output_shape[1:2] == (len(parent.output_names),):
        rows = {name: row for row, name in enumerate(parent.output_names)}
        resize_head(network, shape, [rows.get(name) for name in task.output_names])
        # Updates the module's metadata at once, in case the run fails and the module is used again.
        task.make_predictor(network, preprocessing, parent.training_fingerprints)


def describe_parent(parent: Parent, task: Task) -> str:
    """States what the run inherits, for the terminal and the report."""
    facts = ["preprocessing kept" if parent.preprocessing else "new preprocessing, as the input layer has changed"]
    if parent.output_names:
        previous, current = set(parent.output_names), set(task.output_names)
        facts.append(f"head rows kept for {len(previous & current):,} of {len(current):,} outputs")
        if added := [name for name in task.output_names if name not in previous]:
            facts.append(f"new: {format_names(added)}")
        if dropped := [name for name in parent.output_names if name not in current]:
            facts.append(f"dropped, as the data has no training images for them: {format_names(dropped)}")
    if parent.training_fingerprints is None:
        facts.append("its training images are unknown, so any that are held out here inflate the score")
    else:
        facts.append("none of its training images is held out")
    return "; ".join(facts)


RelativePath = tuple[str, ...]


def recover_training_fingerprints(
    model_path: str | os.PathLike[str], *candidates: Samples, match_array_rows: bool = False
) -> Array | None:
    """Returns the fingerprints of the images that a run and its ancestors trained on, or None without a split.json.

    The images are read from the run's own data. Those that are no longer there are looked up in `candidates` by
    their path below the data root, and with `match_array_rows` by their row index.
    """
    fingerprints: list[Array] = []
    visited: set[Path] = set()
    path: Path | None = expand_user_path(model_path)
    while path:
        run = RunDirectory(path.parent if path.name == RunDirectory(path).model.name else path)
        if run.path in visited or (split := run.read_split()) is None:
            break
        visited.add(run.path)
        settings = Settings.read(run.settings) if path_exists(run.settings) else Settings(data=USER_DATA)
        missing = _get_relative_training_paths(split)
        lookups = [samples for samples in candidates if match_array_rows or not isinstance(samples.source, np.ndarray)]
        fingerprints.append(np.zeros(0, np.int64))
        for source in _open_splits(settings), lookups:
            matched: set[RelativePath] = set()
            for samples in source:
                matches = _match_paths(samples, missing)
                fingerprints.append(compute_fingerprints(samples.take(np.array(list(matches), np.intp))))
                matched.update(matches.values())
            missing -= matched
        path = Path(settings.weights) if settings.weights else None
    return np.unique(np.concatenate(fingerprints)) if fingerprints else None


def _open_splits(settings: Settings) -> list[Samples]:
    """Returns no splits if the run's data has moved or was given in Python."""
    if settings.data != USER_DATA:
        with suppress(LaminaError, OSError):
            return list(open_data(settings.data).parts.values())
    return []


def _get_relative_training_paths(split: dict[str, list[str]]) -> set[RelativePath]:
    """The stored names may be relative to an unknown working directory, so their common prefix is dropped."""
    prefix_length = len(find_common_directory(name for names in split.values() for name in names).parts)
    return {PurePath(name).parts[prefix_length:] for name in split["train"]}


def _match_paths(samples: Samples, relative_paths: set[RelativePath]) -> dict[int, RelativePath]:
    """Maps the index of each sample whose path ends with one of `relative_paths` to that one."""
    depths, matches = set(map(len, relative_paths)), {}
    for index in range(len(samples)):
        parts = Path(samples.name(index)).absolute().parts
        for depth in depths:
            if parts[-depth:] in relative_paths:
                matches[index] = parts[-depth:]
    return matches
