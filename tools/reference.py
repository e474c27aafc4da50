"""Writes docs/api.md from the package's signatures and docstrings: python tools/reference.py"""

import dataclasses
import enum
import inspect
import textwrap
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import lamina

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
# For each module that mirrors one of PyTorch or torchvision, the names that lamina adds. An oracle test checks them.
ADDED_NAMES = {
    "lamina": """Classifier dense_matrix diagnose explain features filter_image freeze profile read_image summary
        synchronize train MultiLabelClassifier Regressor Segmenter quantize quantize_model""",
    "lamina.nn": """LayerNorm2d SqueezeExcitation StochasticDepth
        BasicBlock BatchNorm Bottleneck ConvBlock Convolution CoordConv2d GlobalAvgPool2d GlobalMaxPool2d
        Inception PreActBlock PreActBottleneck Residual VGGStage""",
    "lamina.nn.functional": "coord_conv2d global_avg_pool2d global_max_pool2d",
    "lamina.nn.init": "fans",
    "lamina.nn.utils": "fold_batch_norm",
    "lamina.nn.parallel": "",
    "lamina.optim": "",
    "lamina.optim.lr_scheduler": "WarmupLR",
    "lamina.autograd": "NumpyFunction",
    "lamina.linalg": "",
    "lamina.jit": "load save script trace",  # PyTorch has removed them, but model sources still use them
    "lamina.fx": "",
    "lamina.amp": "",
    "lamina.cuda": "",
    "lamina.accelerator": "",
    "lamina.distributed": "get_local_rank shard",
    "lamina.datasets": "",
    "lamina.transforms": "",
    "lamina.transforms.functional": "",
    "lamina.tv_tensors": "",
    "lamina.utils": "",
    "lamina.utils.checkpoint": "",
    "lamina.utils.data": "",
}
OWN_MODULES = [
    f"lamina.{name}" for name in ("training", "classifier", "models", "onnx", "analysis", "report", "data", "errors")
]
INTRODUCTION = """# API reference

`python tools/reference.py` writes this page from the docstrings, and `help()` adds the types. The first part documents
lamina's own names. [The second](#pytorchs-and-torchvisions-names) lists those that mean what they do in PyTorch or
torchvision, [with these differences](from-pytorch.md).
"""


def iterate_public_names(module):
    """Yields the names in `__all__`, or else those that `module` defines or re-exports, with their values."""
    names = getattr(module, "__all__", None) or [name for name in dir(module) if not name.startswith("_")]
    for name in sorted(names, key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        is_ours = (inspect.isclass(value) or inspect.isroutine(value)) and value.__module__.startswith("lamina.")
        if is_ours and (module is lamina or hasattr(module, "__all__") or _is_defined_in(value, module)):
            yield name, value


def _is_defined_in(value, module):
    reexport = f"import {value.__name__} as {value.__name__}"
    return value.__module__ == module.__name__ or reexport in inspect.getsource(module)


def get_docstring(value):
    """The docstring on one line. One that a dataclass or a base class supplies does not count."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else " ".join(text.split())


class _Verbatim(str):
    __repr__ = str.__str__


def _format_default(value):
    if value is inspect.Parameter.empty or isinstance(value, bool | int | float | str | tuple | None):
        return value
    return _Verbatim(value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", "..."))


def format_signature(value):
    """The parameter list without annotations. Empty for what users do not call."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | enum.Enum | tuple)):
        return ""
    if inspect.isclass(value) and value.__init__ is object.__init__:
        return "()"
    function = value.__init__ if inspect.isclass(value) else value
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_format_default(parameter.default))
        for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def iterate_member_lines(cls):
    """Yields a line for each documented field, method and property. Of a layer, only those that it adds."""
    inherited = dir(lamina.nn.Module) if issubclass(cls, lamina.nn.Module) else ()
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if "help" in field.metadata:
            yield f"  - `{field.name}`: {field.metadata['help']}\n"
    if fields := getattr(cls, "_fields", None):
        yield f"  - Fields: {', '.join(f'`{name}`' for name in fields)}.\n"
    for name in dir(cls):
        member = getattr(cls, name)
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isroutine(function) and (getattr(function, "__module__", None) or "").startswith("lamina.")
        if is_ours and not name.startswith("_") and name not in inherited and get_docstring(function):
            yield f"  - `{name}{format_signature(member)}`: {get_docstring(function)}\n"


def iterate_own_sections():
    """Yields each module's path with lamina's own names in it. A name is documented under its shortest path."""
    seen = set()
    for path in ["lamina", *OWN_MODULES, *list(ADDED_NAMES)[1:]]:
        names = dict(iterate_public_names(import_module(path)))
        names = {name: names[name] for name in ADDED_NAMES[path].split()} if path in ADDED_NAMES else names
        if names:
            yield path, {name: (value, value in seen) for name, value in names.items()}
        seen.update(names.values())


def list_mirrored_names(path):
    return [name for name, _ in iterate_public_names(import_module(path)) if name not in ADDED_NAMES[path].split()]


def _format_name_list(title, names):
    text = f"**{title}**: {', '.join(f'`{name}`' for name in names)}."
    return f"\n{textwrap.fill(text, 120)}\n"


def format_page():
    parts = [INTRODUCTION]
    for path, names in iterate_own_sections():
        parts.append(f"\n## `{path}`\n\n")
        for name, (value, is_repeated) in names.items():
            if is_repeated:
                parts.append(f"- `{name}`: as above.\n")
                continue
            parts.append(f"- `{name}{format_signature(value)}`: {get_docstring(value)}\n")
            if inspect.isclass(value) and not issubclass(value, enum.Enum):
                parts += iterate_member_lines(value)
    parts.append("\n## PyTorch's and torchvision's names\n")
    parts += [_format_name_list(f"`{path}`", list_mirrored_names(path)) for path in ADDED_NAMES]
    for title, cls in ("`lamina.Tensor`", lamina.Tensor), ("`lamina.nn.Module`", lamina.nn.Module):
        parts.append(_format_name_list(title, [name for name in dir(cls) if not name.startswith("_")]))
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(format_page(), "utf-8", newline="\n")
