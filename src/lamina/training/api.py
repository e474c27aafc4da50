"""`train`: merges the options, selects the run directory and starts the run."""

import copy
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from lamina.core import get_rng_state, set_rng_state
from lamina.core.devices import get_module_device
from lamina.data import DataLike, Preprocessing, Samples
from lamina.data.names import find_split_name
from lamina.data.random_images import RandomImages
from lamina.data.readers.dataset_transforms import find_normalization
from lamina.distributed.launcher import INDEPENDENT_RUNS_HINT, get_process_group
from lamina.errors import SettingsError
from lamina.filesystem import expand_user_path, path_exists
from lamina.nn import Module
from lamina.nn.parallel import DistributedDataParallel
from lamina.progress import Display
from lamina.tasks.predictor import Predictor
from lamina.training.checkpoint import read_checkpoint, read_preprocessing
from lamina.training.class_weights import apply_class_weights
from lamina.training.comparison import write_result
from lamina.training.cross_validation import check_fold_settings, cross_validate, divide_time
from lamina.training.data_setup import get_data_setting, prepare_data, resolve_existing_path
from lamina.training.defaults import ResolvedConfig, resolve_config
from lamina.training.model_selection import get_rank_device
from lamina.training.parent import find_parent, is_model_path, resolve_model_path
from lamina.training.run import Result, Run
from lamina.training.run_directory import create_run, find_run
from lamina.training.settings import USER_MODULE, Settings

type EpochCallback = Callable[[dict[str, Any]], object]
# Random transforms replace lamina's own augmentation, and no cache can hold their results.
_RANDOM_IMAGE_DEFAULTS = Settings(views=0, flip=False, crop=1, shift=0, cutout=0)


def train(
    data: DataLike = None,
    *,
    model: str | os.PathLike[str] | Module | Predictor[Any, Any] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: EpochCallback | None = None,
    **options: Any,
) -> Any:
    """Trains on a path, on `(images, labels)` or on the embedded digits, and writes a run directory.

    Returns the predictor of the data's task: for classification, a `Classifier`. `data` may also be a map-style
    `Dataset` of (image, label) pairs, with random transforms. `model` is a name; a run, a model file or a predictor to
    continue from; or your own module, which is trained in place. `out` defaults to a new directory in `runs`.
    `callback` is called after each epoch with a dictionary, the epoch's row of metrics.csv. The `options` are the
    fields of `Settings`, `settings` for a file of them, and `quiet`. Unset options are resolved from the data.

    Ctrl-C or SIGTERM saves a checkpoint, from which `resume=True` continues. Under `mpiexec` or `srun` the ranks train
    one model together, and each returns the predictor.
    """
    options |= {"model": model, "epochs": epochs, "seed": seed, "out": out, "resume": resume, "callback": callback}
    return run_training(data, **options).classifier


def run_training(
    data: DataLike = None,
    *,
    model: str | os.PathLike[str] | Module | Predictor[Any, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    settings: Settings | str | os.PathLike[str] | None = None,
    quiet: bool = False,
    callback: EpochCallback | None = None,
    **options: Any,
) -> Result:
    """Like `train`, but also returns the run's directory and metrics."""
    start_time, group = time.monotonic(), get_process_group()
    with _interrupt_on_sigterm(), group.propagate_errors(), ExitStack() as locks:
        locks.callback(set_rng_state, get_rng_state())  # the run's seed must not affect the caller's random numbers
        display = Display(quiet or group.rank > 0)
        module = _get_module(model)
        if callback is not None and not callable(callback):
            raise SettingsError(f"callback must be a function of one dictionary, not {callback!r:.80}.")
        options |= {"data": get_data_setting(data), "model": model if module is None else USER_MODULE}
        requested, path = _merge_options(options, settings), None if out is None else expand_user_path(out)
        _check_same_options(requested, path, resume)
        existing, saved = group.run_on_rank_zero(lambda: find_run(requested, path, resume))
        checkpoint = None
        if existing and saved:
            group.run_on_rank_zero(lambda: locks.enter_context(existing.lock()))
            checkpoint = group.run_on_rank_zero(lambda: read_checkpoint(existing))
        elif resume:
            display.print_status("There is no such run to resume, so this one starts afresh.")
        requested = requested.with_defaults(saved or Settings())
        if isinstance(model, Predictor):
            requested = requested.with_defaults(Settings(pretrained=True))
        if requested.model == USER_MODULE and module is None:
            raise SettingsError("That run trained a module of your own. Pass it again as model=, in Python.")

        check_fold_settings(requested)
        is_cross_validating = bool(requested.folds and not requested.fold)
        # A module is trained in place, and each fold must start from its initial weights.
        initial = copy.deepcopy(module) if is_cross_validating and isinstance(model, Module) else model

        default_device = "cpu" if module is None else str(get_module_device(module))
        requested = requested.with_defaults(Settings(device=default_device))
        get_rank_device(requested.device)  # raises before the data is read if there is no such device
        resumed = existing if saved else None
        parent = find_parent(requested, data, module, resumed, checkpoint is not None)
        saved_split = preprocessing = None
        if resumed and checkpoint:
            preprocessing = group.run_on_rank_zero(lambda: read_preprocessing(checkpoint, resumed))
            if checkpoint["version"] == 1:  # its seed gave another split, before the near-duplicate search
                saved_split = group.run_on_rank_zero(resumed.read_split)
        fingerprints = parent.training_fingerprints if parent else None
        prepared, findings, gallery = prepare_data(
            data, requested, display, trained_fingerprints=fingerprints, saved_split=saved_split
        )
        if isinstance(prepared.train.source, RandomImages):
            requested = _disable_augmentation(requested)
        held_out_count = len(prepared.validation) + len(prepared.test)
        config = resolve_config(divide_time(requested), prepared.train, module, parent, preprocessing, held_out_count)
        config = _complete_config(config, requested, data, prepared.train)
        run = Run(prepared, config, findings, gallery, display, checkpoint)
        group.all_reduce_scalars()  # a barrier, so that no directory is created if any rank has failed
        claim = partial(existing.claim, resume=resume) if existing else partial(create_run, requested)
        directory = resumed or group.run_on_rank_zero(lambda: claim(locks))
        description = run.description | {"Folder": str(directory.path)}
        if requested.folds:
            stage = f"fold {requested.fold}" if requested.fold else "the final model, before the folds"
            description = {"Cross-validation": f"{requested.folds} folds; this is {stage}"} | description
        display.print_status(*(f"{topic}: {text}" for topic, text in description.items()))
        try:
            result = run.execute(directory, start_time, partial(_call_callback, callback, requested.fold))
            if is_cross_validating:
                description = run.description
                del run  # frees its image cache

                def train_fold(**arguments: Any) -> Result:
                    fold_model = copy.deepcopy(initial) if isinstance(initial, Module) else initial
                    fold_model = fold_model if module is not None else None  # a name or a path is in the settings
                    return run_training(data, model=fold_model, quiet=quiet, callback=callback, **arguments)

                result = cross_validate(result, prepared, config.settings, train_fold, description, findings, gallery)
            if not group.rank:
                write_result(result)
            return result
        except KeyboardInterrupt:
            status = "Its checkpoint is saved" if path_exists(directory.checkpoint) else "It has no checkpoint yet"
            display.print_status(f"The run in {directory.path} has stopped. {status}. Rerun it with --resume.")
            raise


def _disable_augmentation(requested: Settings) -> Settings:
    if requested.views:
        raise SettingsError(f"views={requested.views} would cache the data set's random transforms. Leave it out.")
    return requested.with_defaults(_RANDOM_IMAGE_DEFAULTS)


def _complete_config(config: ResolvedConfig, requested: Settings, data: DataLike, samples: Samples) -> ResolvedConfig:
    """Adds the class weights and the data set's normalization, and stores the undivided time limit."""
    settings = replace(config.settings, time=requested.time or config.settings.time)
    task, preprocessing = apply_class_weights(config.task, settings, samples), config.preprocessing
    return replace(config, task=task, settings=settings, preprocessing=_apply_normalization(preprocessing, data))


def _apply_normalization(preprocessing: Preprocessing, data: DataLike) -> Preprocessing:
    """Uses the data set's `Normalize`, so that the trained module accepts the data set's own tensors."""
    splits = {find_split_name(str(key)): value for key, value in data.items()} if isinstance(data, Mapping) else {}
    if not (normalization := find_normalization(splits.get("train", data))):
        return preprocessing
    if not {len(normalization.mean), len(normalization.std)} <= {1, preprocessing.channels}:
        return preprocessing  # the network takes other channels, so it cannot accept those tensors anyway
    low, high = preprocessing.window or (0, 1)
    mean = tuple((value - low) / (high - low) for value in normalization.mean)
    return replace(preprocessing, mean=mean, std=tuple(value / (high - low) for value in normalization.std))


def _call_callback(callback: EpochCallback | None, fold: int | None, metrics: dict[str, Any]) -> None:
    """Only on rank 0. The callback's random numbers do not affect the run."""
    if callback and not get_process_group().rank:
        random_state = get_rng_state()
        try:
            callback(metrics | {"fold": fold} if fold else metrics)
        finally:
            set_rng_state(random_state)


def _get_module(model: object) -> Module | None:
    """Returns the module to train in place, or None if `model` is a name or a path."""
    if isinstance(model, Predictor):  # a copy, so that the caller's predictor is unchanged
        module: Module = copy.deepcopy(model.module)
        model.task.make_predictor(module, model.preprocessing, model.training_fingerprints)  # updates its metadata
        return module
    if isinstance(model, Module):
        return model.module if isinstance(model, DistributedDataParallel) else model
    if not isinstance(model, str | os.PathLike | None):
        raise SettingsError(
            f"model must be a name, a path, a Classifier or an instance of lamina.nn.Module, not {model!r:.80}."
        )
    return None


def _merge_options(options: dict[str, Any], base: Settings | str | os.PathLike[str] | None) -> Settings:
    """Returns the user's request: `options`, with defaults from the settings `base`."""
    requested = Settings.from_dict(options)
    if base is not None:
        requested = requested.with_defaults(base if isinstance(base, Settings) else Settings.read(base))
    model = options["model"] or requested.model  # a path object is never a name, and Settings has made it a string
    weights = requested.weights and resolve_existing_path(requested.weights)
    return replace(requested, model=model and resolve_model_path(model), weights=weights)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """SIGTERM raises KeyboardInterrupt inside the block, and SystemExit(143) outside it.

    Does nothing outside the main thread, or if the program handles or ignores SIGTERM itself.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous_handler is None or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminating = False

    def handle_interrupt(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM or previous_handler == signal.SIG_DFL:
            raise KeyboardInterrupt
        if callable(previous_handler):  # otherwise SIG_IGN, as in a shell's background job
            previous_handler(number, frame)

    def handle_sigterm(number: int, frame: FrameType | None) -> None:
        nonlocal is_terminating
        if is_terminating:  # a scheduler and a launcher may both send it, and the second must not abort the save
            return
        is_terminating = True
        # Critical sections defer signals by replacing the SIGINT handler, so SIGTERM goes through the current one.
        current_handler = signal.getsignal(signal.SIGINT)
        (current_handler if callable(current_handler) else handle_interrupt)(number, frame)

    signal.signal(signal.SIGINT, handle_interrupt)
    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    except KeyboardInterrupt:
        if not is_terminating:
            raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, previous_handler)
    if is_terminating:
        raise SystemExit(128 + signal.SIGTERM)


def _check_same_options(requested: Settings, out: object, resume: bool) -> None:
    """Raises SettingsError if the ranks' options differ in anything but paths, which may be local to each machine."""
    model = None if is_model_path(requested.model) else requested.model
    local = replace(requested, data=None, model=model, weights=None).to_dict() | {"out": out, "resume": resume}
    first, *others = get_process_group().all_gather(local)
    if names := sorted({name for other in others for name, _ in first.items() ^ other.items()}):
        raise SettingsError(
            f"The ranks train one model together, but differ in: {', '.join(names)}. "
            f"Give all the same options. {INDEPENDENT_RUNS_HINT}"
        )
