"""One run, from its resolved configuration to its description and the files in its directory."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lamina.capture.executable import FrozenModule
from lamina.classifier import Classifier, Evaluation
from lamina.cpu_count import get_num_threads
from lamina.data import Augmentation, Batches, DataSet, Samples
from lamina.data.fingerprints import compute_fingerprints
from lamina.data.mask_batches import make_batches
from lamina.distributed.launcher import get_process_group
from lamina.filesystem import path_exists
from lamina.formatting import escape_control_characters, format_names
from lamina.graph import Array
from lamina.models.compact import Compact
from lamina.nn import BatchNorm, Module
from lamina.progress import Display, format_duration
from lamina.report import write_report
from lamina.report.gallery import Gallery
from lamina.training.activation_cache import ActivationBatches
from lamina.training.calibration import calibrate_network
from lamina.training.checkpoint import (
    Checkpointer,
    TrainerState,
    check_data_unchanged,
    compute_data_digest,
    make_state_codec,
)
from lamina.training.defaults import ResolvedConfig
from lamina.training.layer_roles import (
    find_layer_roles,
    freeze_scope,
    get_version_1_layer_roles,
    is_unet_module,
    make_optimizer,
)
from lamina.training.linear_probe import fit_head
from lamina.training.parent import describe_parent, is_model_path
from lamina.training.run_directory import RunDirectory
from lamina.training.schedule import Deadline
from lamina.training.segmentation import get_encoder_name
from lamina.training.settings import COMPACT, USER_MODULE
from lamina.training.trainer import Trainer, evaluate_batches
from lamina.training.whitening import whiten_filters

_OPTIMIZER_NAMES = {"muon": "Muon", "adamw": "AdamW", "sgd": "SGD"}
_IMBALANCE_RATIO = 10


@dataclass(frozen=True)
class Result:
    """A finished run."""

    classifier: Classifier
    folder: Path
    evaluation: Evaluation
    """On the test split, else the validation split, else the training images."""
    summary: dict[str, Any]
    """What `lamina train --json` prints."""

    def __str__(self) -> str:
        lines = self.classifier.task.format_summary(self.summary)
        if self.summary["scored_on"] == "training":
            lines.append("No images were held out, so expect less on new ones.")
        lines += [f"Model: {self.summary['model']}", f"Report: {self.summary['report']}"]
        return "\n".join(map(escape_control_characters, lines))


class Run:
    """The constructor decodes the images and writes nothing, so an invalid option leaves no directory."""

    def __init__(
        self,
        data: DataSet,
        config: ResolvedConfig,
        findings: list[str],
        gallery: Gallery,
        display: Display,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.data, self.config, self.findings, self.display = data, config, findings, display
        self.gallery, self.checkpoint = gallery, checkpoint
        is_version_1 = bool(checkpoint and checkpoint["version"] == 1)
        self.is_calibrated = config.settings.calibrate is not False and not is_version_1
        if is_version_1:
            self.roles = get_version_1_layer_roles(config.network)
        else:
            self.roles = find_layer_roles(config.network, (config.preprocessing.channels, *config.preprocessing.size))
        with freeze_scope(config.network, config.freeze, self.roles.head):
            pass  # validates the setting
        self.data_digest = compute_data_digest(data)
        options = {"augmentation": config.augmentation, "balance": config.balance, "seed": config.seed}
        self.batches = self._load_batches(data.train, shuffle=True, alternate_flips=not is_version_1, **options)
        # Shuffled, so that the first few batches are a representative sample.
        shuffled = data.validation.take(np.random.default_rng(0).permutation(len(data.validation)))
        self.validation = self._load_batches(shuffled) if shuffled else None
        self.test = self._load_batches(data.test) if data.test else None
        self.example_batch = self.batches.batch(0, 0)
        self.description = describe_run(data, config, self.batches.batch_size)

    def _load_batches(self, samples: Samples, **options: Any) -> Batches:
        with self.display.show_progress("Loading the images") as progress:
            build = ActivationBatches if self.config.views else make_batches
            return build(samples, self.config.preprocessing, self.config.batch_size, progress=progress, **options)

    @cached_property
    def _frozen_trunk(self) -> FrozenModule:
        return FrozenModule(self.config.trunk, check_independence=False)

    def _cache_activations(self, batches: Batches | None) -> None:
        if isinstance(batches, ActivationBatches) and not batches.is_cached:
            with self.display.show_progress("Running the frozen layers") as progress:
                batches.cache_activations(self._frozen_trunk, self.config.views if batches.shuffle else 1, progress)

    def _initialize_from_data(self) -> None:
        """Computes the initial weights that depend on the images."""
        config = self.config
        if config.model == COMPACT and isinstance(config.network, Compact):
            whiten_filters(config.network.stem, self.example_batch.images, config.seed)
        if isinstance(self.batches, ActivationBatches):
            with self.display.show_progress("Fitting the head") as progress:
                fit_head(config.tail, self.batches, config.task, config.label_smoothing, progress)

    def execute(
        self, directory: RunDirectory, start_time: float, callback: Callable[[dict[str, Any]], object]
    ) -> Result:
        """Trains from the checkpoint, or from the start, and writes the results. `callback` gets each epoch's row."""
        config, network, display = self.config, self.config.network, self.display
        if self.checkpoint:
            check_data_unchanged(self.checkpoint, self.data, self.data_digest, directory)
        else:
            self._write_initial_files(directory)
        with freeze_scope(network, config.freeze, self.roles.head) as norms:
            hyperparameters = config.lr, config.head_lr, config.weight_decay
            optimizer = make_optimizer(network, self.roles, config.optimizer, *hyperparameters)
            checkpointer = Checkpointer(directory, config, optimizer, self.data_digest)
            state = checkpointer.restore(self.checkpoint)
            if not state.is_finished:
                preparation_start = time.monotonic()
                for batches in self.batches, self.validation, self.test:
                    self._cache_activations(batches)
                if state.step_count:  # the first invocation has already spent this part of a time limit
                    start_time += time.monotonic() - preparation_start
                elif not (config.parent or config.weights):
                    self._initialize_from_data()
            start_time -= state.seconds
            if state.is_finished:
                display.print_status("This run has already finished.")
            elif state.step_count:
                display.print_status(f"Resuming at step {state.step_count:,}.")
            final_batch_count = len(self.validation or ()) + len(self.test or ())
            deadline = Deadline(config.time, final_batch_count) if config.time else None
            norms = [] if config.keeps_statistics else norms
            evaluation = Trainer(
                config, self.batches, self.validation, norms, checkpointer, display, deadline, state, start_time
            ).fit(callback)
        network.zero_grad()
        return self._write_results(directory, state, evaluation, start_time)

    def _write_initial_files(self, directory: RunDirectory) -> None:
        if get_process_group().rank:
            return
        # Before the settings, whose presence makes the run resumable.
        if parent := self.config.parent:
            with directory.translate_write_errors():
                self._make_predictor(parent.training_fingerprints).save(directory.initial_model)
        directory.write_initial_files(self.config.settings, self.data)

    def _make_predictor(self, fingerprints: Array | None) -> Any:
        return self.config.task.make_predictor(self.config.network, self.config.preprocessing, fingerprints)

    def _evaluate(self, batches: Batches) -> Any:
        self._cache_activations(batches)
        with self.display.show_progress("Evaluating") as progress:
            return evaluate_batches(self.config, batches, progress, len(batches))

    def _write_results(
        self, directory: RunDirectory, state: TrainerState, evaluation: Any, start_time: float
    ) -> Result:
        """Calibrates, evaluates, and writes the model and the report. `evaluation` is the last validation, or None."""
        task, split = self.config.task, "test" if self.test else "validation" if self.validation else "training"
        temperature, preprocessing = None, self.config.preprocessing
        if self.validation:
            task, evaluation = task.tune_decoding(evaluation or self._evaluate(self.validation))
            self.config = replace(self.config, task=task)
        if self.validation and self.is_calibrated:
            input_shape = (preprocessing.channels, *preprocessing.size)
            if temperature := calibrate_network(self.config.network, input_shape, evaluation):
                evaluation = evaluation.with_temperature(temperature)
        if self.test or evaluation is None:
            evaluation = self._evaluate(self.test or self.validation or self._load_batches(self.data.train))
        fingerprints = [compute_fingerprints(self.data.train)]
        if (parent := self.config.parent) and parent.training_fingerprints is not None:
            fingerprints.append(parent.training_fingerprints)
        self.config.network.eval().to("cpu")
        predictor = self._make_predictor(np.unique(np.concatenate(fingerprints)))
        if not get_process_group().rank:
            with directory.translate_write_errors():
                # The final checkpoint is written first, so an existing model file already has these weights.
                if not path_exists(directory.model):
                    predictor.save(directory.model)
                write_report(
                    directory.report,
                    title=self.data.name,
                    evaluation=evaluation,
                    split=split,
                    task=task,
                    preprocessing=predictor.preprocessing,
                    history=make_state_codec(task).encode(state.history),
                    batch=self.example_batch,
                    description=self.description,
                    findings=self.findings,
                    gallery=self.gallery,
                    predictor=predictor,
                )
        summary = task.summarize_evaluation(evaluation) | {
            "images": len(evaluation.samples),
            "scored_on": split,
            f"validation_{task.primary_metric.name}": state.history[state.best_epoch - 1].validation_metric,
            "temperature": temperature,
            "model": str(directory.model),
            "report": str(directory.report),
            "folder": str(directory.path),
            "epochs": len(state.history),
            "kept_epoch": state.best_epoch,
            "steps": state.step_count,
            "seconds": time.monotonic() - start_time,
            "skipped": [{"path": path, "error": error} for path, error in self.data.skipped],
            "settings": self.config.settings.to_dict(),
        }
        return Result(predictor, directory.path, evaluation, summary)


def describe_run(data: DataSet, config: ResolvedConfig, batch_size: int) -> dict[str, str]:
    """Returns a line per topic, for the terminal and the report."""
    return {
        "Data": _describe_data(data, config),
        "Model": _describe_model(config),
        **({"Parent": describe_parent(config.parent, config.task)} if config.parent else {}),
        "Input": _describe_input(config),
        "Training": _describe_training(config, batch_size),
        "Augmentation": _describe_augmentation(config.augmentation, data.classes),
    } | _describe_ranks(batch_size, config.network)


def _describe_data(data: DataSet, config: ResolvedConfig) -> str:
    sizes = ", ".join(f"{len(split):,} {name.replace('train', 'training')}" for name, split in data.parts.items())
    text, counts = f"{data.name}: {config.task.describe_targets()}; {sizes} images", data.train.counts().values()
    if config.settings.class_weights and not config.balance:
        return f"{text}; the loss has class weights"
    if config.balance:
        unit = "class" if config.task.name == "classification" else "stratum of the targets"
        return f"{text}; every {unit} is sampled equally often"
    if config.task.name == "classification" and max(counts) >= _IMBALANCE_RATIO * min(counts):
        return f"{text}; classes have {min(counts):,} to {max(counts):,} images, which --balance would even out"
    return text


def _describe_model(config: ResolvedConfig) -> str:
    network = config.network
    source = config.model if is_model_path(config.model) else config.weights
    name = config.model if config.model and config.model != source else type(network).__name__
    name = f"your {type(network).__name__}" if name == USER_MODULE else name
    if is_unet_module(network) and config.model != USER_MODULE and not config.parent:
        name = f"U-Net on {get_encoder_name(config.model)}"
    facts = [f"{name} of width {config.width}" if config.width else name]
    facts.append(f"{sum(parameter.numel() for parameter in network.parameters()):,} parameters")
    if config.model == USER_MODULE:
        facts.append("fine-tuned" if config.pretrained else "trained from the weights that it has")
    else:
        origin = Path(source).name if source else "ImageNet"
        facts.append(f"fine-tuned from {origin}" if config.pretrained else "from scratch")
    return ", ".join(facts) + ("" if config.freeze == "none" else f"; frozen: {config.freeze}")


def _describe_input(config: ResolvedConfig) -> str:
    preprocessing, start = config.preprocessing, config.start_size
    color_mode = {1: "gray", 3: "color"}.get(preprocessing.channels, f"{preprocessing.channels} channels")
    facts = [f"{preprocessing.size[1]}x{preprocessing.size[0]} {color_mode}", f"{preprocessing.fit} to fit"]
    if preprocessing.fit == "tile":
        facts[1] = "tiles" if preprocessing.downscale == 1 else f"tiles at 1/{preprocessing.downscale} scale"
    if preprocessing.window:
        facts.append(f"intensities {preprocessing.window[0]:g} to {preprocessing.window[1]:g}")
    if preprocessing.background:
        facts.append(f"line art on {preprocessing.background} (line art on the opposite background is inverted)")
    if start and start < min(preprocessing.size):
        facts.append(f"growing from {start} pixels")
    return ", ".join(facts)


def _describe_training(config: ResolvedConfig, batch_size: int) -> str:
    limits = [_format_count(config.epochs, "epoch")] if config.epochs else []
    limits += [format_duration(config.time)] if config.time else []
    head = "decoder" if is_unet_module(config.network) else "last layer"
    lr = f"{config.lr:g}" + ("" if config.head_lr == config.lr else f" ({config.head_lr:g} in the {head})")
    facts = [" or at most ".join(limits), f"batches of {batch_size}"]
    facts.append(f"{_OPTIMIZER_NAMES[config.optimizer]} in one cycle up to {lr}")
    if config.views:
        facts.append(f"on {_format_count(config.views, 'cached view')} of each image")
    facts += [f"patience {config.patience}"] if config.patience else []
    facts += ["bfloat16 where this device has it and it is faster"] if config.precision == "bf16" else []
    facts += ["TF32 where this device has it"] if config.precision == "tf32" else []
    facts += [f"on {config.device}"] if config.device != "cpu" else []
    return ", ".join([*facts, f"seed {config.seed}"])


def _describe_augmentation(augmentation: Augmentation, classes: tuple[str, ...]) -> str:
    defaults = vars(Augmentation(unflipped_labels=augmentation.unflipped_labels))
    enabled = {name.replace("_", " "): value for name, value in vars(augmentation).items() if value != defaults[name]}
    text = ", ".join(name if value is True else f"{name} {value:g}" for name, value in enabled.items()) or "none"
    if augmentation.unflipped_labels:
        text += f"; no flip for {format_names([classes[label] for label in augmentation.unflipped_labels])}"
    return text


def _describe_ranks(batch_size: int, network: Module) -> dict[str, str]:
    group = get_process_group()
    if group.size == 1:
        return {}
    rows = group.all_gather(len(group.get_local_rows(batch_size)))
    machines, threads = _format_count(group.host_count, "machine"), _format_count(get_num_threads(), "thread")
    text = f"{group.size} on {machines}, with {threads} and up to {rows[0]} images of a batch each"
    if idle_count := rows.count(0):
        text += f"; {idle_count} of them get no images, which --batch-size {2 * group.size} or more would change"
    if any(isinstance(layer, BatchNorm) for layer in network.modules()):
        text += "; BatchNorm normalizes by each rank's images"
    return {"Ranks": text}


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
