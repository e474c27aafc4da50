"""The tasks by name, and their records in files. A task's module is imported on first use."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, cast

from lamina.errors import ModelError
from lamina.records import RecordCodec
from lamina.tasks.base import Task

_TASK_TYPES = {
    "classification": "lamina.tasks.classification.classifier:Classification",
    "multilabel": "lamina.tasks.multilabel.classifier:MultiLabel",
    "regression": "lamina.tasks.regression.regressor:Regression",
    "segmentation": "lamina.tasks.segmentation.segmenter:Segmentation",
}
_CODEC = RecordCodec(field_names={"output_names": "classes"})


def get_task_type(name: str) -> Any:
    """Returns the class that implements `Task` under `name`."""
    if name not in _TASK_TYPES:
        raise ModelError(f"This lamina has no task {name!r:.60}, only {', '.join(_TASK_TYPES)}. Upgrade lamina.")
    return resolve_name(_TASK_TYPES[name])


def encode_task(task: Task) -> dict[str, Any]:
    """Returns the task's dataclass fields as JSON values. `output_names` has the key `classes`."""
    values = {field.name: getattr(task, field.name) for field in fields(cast("Any", task))}
    return {_CODEC.field_names.get(name, name): _CODEC.encode(value) for name, value in values.items()}


def decode_task(name: str, record: Mapping[str, Any]) -> Task:
    """The inverse of `encode_task`. Raises ValueError for an invalid record."""
    task: Task = _CODEC.decode(get_task_type(name), record, "task")
    if len(set(task.output_names)) < len(task.output_names) or not task.output_names:
        raise ValueError("its class names are missing or repeated")
    return task


def decode_onnx_task(properties: Mapping[str, str]) -> Task:
    """Returns the task of an exported file's first output, from its `metadata_props`."""
    name = properties.get("task", "classification")
    keys = {"classes", *(field.name for field in fields(get_task_type(name)))}
    return decode_task(name, {key: json.loads(value) for key, value in properties.items() if key in keys})
