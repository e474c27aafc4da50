"""Loads a model from a file, a run directory or the name of pretrained weights."""

import os
import shlex
import subprocess
from difflib import get_close_matches
from pathlib import Path
from typing import IO, Any

from lamina.core import safetensors_io, serialization
from lamina.data.formats import is_image_file
from lamina.errors import ModelError, UnknownModelError
from lamina.filesystem import expand_user_path, path_exists
from lamina.tasks import model_file
from lamina.tasks.classification.classifier import Classifier
from lamina.tasks.predictor import Predictor

MODEL_FILE_NAME = "model.safetensors"  # in a run directory
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")


class _MissingModelError(ModelError, FileNotFoundError):
    """Scripts written for PyTorch catch FileNotFoundError to start without a checkpoint."""


class _UnknownNameError(_MissingModelError, UnknownModelError):
    """The argument is a model name and not a path."""


def load(
    path: str | os.PathLike[str] | IO[bytes], map_location: Any = None, *, weights_only: bool | None = None
) -> Any:
    """A predictor from a model file, a run directory or a pretrained model's name; or what `lamina.save` wrote.

    The predictor is a `Classifier`, or its counterpart for another task. An ONNX file that lamina exported loads too.
    `map_location` is the target device, by default the CPU. No code from the file runs, whatever `weights_only` is:
    of a file that `torch.save` wrote, only tensors and plain values are read. Saved state may come from a file object.
    """
    target_device = serialization.resolve_map_location(map_location)
    if not isinstance(path, str | os.PathLike):
        return serialization.load_state(path, target_device)
    expanded_path = expand_user_path(path)
    file = expanded_path / MODEL_FILE_NAME if expanded_path.is_dir() else expanded_path
    try:
        exists = path_exists(file)
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. Check the path and its permissions.") from error
    if not exists:
        return _load_pretrained(path, expanded_path).to(target_device)
    if is_onnx_path(file):
        from lamina.tasks.onnx_import import load_onnx_predictor

        return load_onnx_predictor(file).to(target_device)
    if serialization.is_pytorch_file(file):
        return serialization.load_state(file, target_device)
    try:
        versions = dict.fromkeys(model_file.KINDS, model_file.VERSION) | {serialization.KIND: serialization.VERSION}
        stored = safetensors_io.read_file(file, versions)
    except ModelError:
        _reject_other_formats(file)
        raise
    if stored.kind in model_file.KINDS:
        (module, task, preprocessing), fingerprints = model_file.read_model(file, stored)
        return task.make_predictor(module, preprocessing, fingerprints).to(target_device)
    if stored.kind not in (serialization.KIND, None):
        raise ModelError(f"{file} holds a kind of data that this lamina does not know. Upgrade lamina.")
    return serialization.unpack_state(file, stored, target_device)


def is_onnx_path(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def load_classifier(model: str | os.PathLike[str], map_location: Any = None) -> Classifier:
    """Like `load`, but raises ModelError unless the result is a `Classifier`."""
    predictor = load_predictor(model, map_location)
    if not isinstance(predictor, Classifier):
        raise ModelError(f"{model} is a {predictor.task.name} model, but a classifier is needed here. Give another.")
    return predictor


def load_predictor(model: str | os.PathLike[str], map_location: Any = None) -> Predictor[Any, Any]:
    """Like `load`, but raises ModelError unless the result is the predictor of a task."""
    loaded = load(model, map_location)
    if not isinstance(loaded, Predictor):
        raise ModelError(
            f"{model} holds weights or a checkpoint, without a network and class names. Give a run's model file, "
            "or load the weights into their module and call lamina.Classifier(module, classes, preprocessing).save()."
        )
    return loaded


def _reject_other_formats(file: Path) -> None:
    """A valid file of another format must not be reported as a damaged model."""
    if is_image_file(file):
        raise ModelError(f"{file} is an image, not a model. Name the model first, then the images.")


def _suggest_directory_remedy(directory: Path) -> str:
    if (directory / "settings.json").is_file():
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join  # Windows knows no single quotes
        return f"Finish its run with `{join(['lamina', 'train', '--out', str(directory), '--resume'])}`."
    if runs := list(directory.glob(f"*/{MODEL_FILE_NAME}")):
        return f"Give the directory of one run, such as {max(runs, key=os.path.getmtime).parent}."
    return "Name a finished run's directory or a model file first, then the images."


def _load_pretrained(name: str | os.PathLike[str], file: Path) -> Classifier:
    """For a `name` that is not a file. A directory without a model is an error, even if it has a model's name."""
    from lamina import models

    if file.is_dir():
        raise ModelError(f"The directory {file} has no {MODEL_FILE_NAME}. {_suggest_directory_remedy(file)}")
    if isinstance(name, str) and models.is_known(name.partition(".")[0]) and file.suffix not in _FILE_SUFFIXES:
        return Classifier.pretrained(name)
    published = dict.fromkeys(entry.name for entry in models.architectures() if entry.tags)
    advice = f"Give a model file, a run directory, or one of {', '.join(published)}."
    if not isinstance(name, str) or name != file.stem:
        raise _MissingModelError(f"There is no model at {name}. {advice}")
    if name.lower() == "compact":
        raise _UnknownNameError(
            "The compact network has no fixed architecture: `lamina train` builds it to suit the data. "
            "Give the directory of the run that trained it, such as runs/digits-1."
        )
    matches = get_close_matches(name.lower(), models.names())
    suggestion = f"Did you mean {' or '.join(matches)}? " if matches else ""
    raise _UnknownNameError(f"There is no model at {name}, and none of that name. {suggestion}{advice}")
