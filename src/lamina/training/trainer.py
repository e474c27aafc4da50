"""The training loop, and the evaluation of the network under training."""

import copy
import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lamina.nn as nn
from lamina.backends import cuda, cudnn
from lamina.concurrency import defer_sigint
from lamina.core import Tensor, autocast, enable_grad, get_rng_state, no_grad, set_rng_state, tensor
from lamina.core.devices import get_module_device
from lamina.data import Batch, Batches
from lamina.data.image_ops import Size
from lamina.distributed.launcher import get_process_group
from lamina.distributed.sharding import local_rows_scope
from lamina.errors import LaminaError
from lamina.graph import Array
from lamina.nn.parallel import DistributedDataParallel
from lamina.nn.state_dict import get_persistent_tensors
from lamina.progress import Display, format_duration
from lamina.tasks.base import Metric
from lamina.training import schedule
from lamina.training.activation_cache import ActivationBatches
from lamina.training.checkpoint import Checkpointer, EpochAccumulator, EpochMetrics, TrainerState
from lamina.training.defaults import ResolvedConfig
from lamina.training.layer_roles import recompute_running_statistics, set_training_mode

# Before this many steps, running statistics are too stale for validation, and for the saved model.
_MIN_STEPS_FOR_VALIDATION, _MIN_STEPS_FOR_SAVING = 50, 200
_STATISTICS_BATCH_COUNT = 12


class DivergenceError(LaminaError):
    """The loss or the weights are not finite, so the current state must not replace the checkpoint."""


class _LaunchedStep(NamedTuple):
    """A step whose results have not been read from the device."""

    number: int
    batch: Batch
    outputs: Tensor
    mean_loss: Tensor


@contextmanager
def _allow_tf32() -> Iterator[None]:
    previous = cudnn.allow_tf32, cuda.matmul.allow_tf32
    cudnn.allow_tf32 = cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        cudnn.allow_tf32, cuda.matmul.allow_tf32 = previous


@dataclass
class Trainer:
    """Runs the training steps. Each rank computes its rows of every batch, and all keep the same state."""

    config: ResolvedConfig
    batches: Batches
    validation: Batches | None
    batch_norms: list[nn.BatchNorm]
    """The BatchNorm layers that are not frozen."""
    checkpointer: Checkpointer
    display: Display
    deadline: schedule.Deadline | None
    state: TrainerState
    start_time: float
    """When the run would have begun on the monotonic clock, had it never stopped."""

    def __post_init__(self) -> None:
        self.task, self.network, self.optimizer = self.config.task, self.config.network, self.checkpointer.optimizer
        self._group, self._device = get_process_group(), get_module_device(self.network)
        self._replica = DistributedDataParallel(self.config.tail)
        self._rows = self._group.get_local_rows(self.batches.batch_size)
        # A device runs one step while the host reads the previous one. Several ranks wait for their gradients anyway.
        self._defers_reads = self._device.type != "cpu" and self._group.size == 1
        self._unread_step: _LaunchedStep | None = None
        self._total_steps = (self.config.epochs or math.inf) * len(self.batches)
        self._update_progress: Callable[..., None] = lambda *position: None
        self._step_time, self._mean_loss_note = 0.0, ""
        if isinstance(self.batches, ActivationBatches) and not self.state.is_finished:
            self.batches.upload_activations(self._device)
        self._buffers = list(self.network.buffers())
        self._has_unsaved_state = False  # the state is consistent, and newer than the checkpoint

    def fit(self, callback: Callable[[dict[str, Any]], object]) -> Any:
        """Trains to the end. Returns the final weights' validation result if it computed one, else None."""
        evaluation = None
        with self.display.show_progress("Training") as self._update_progress, enable_grad():
            try:
                while not self.state.is_finished:
                    set_training_mode(self.network, self.batch_norms)
                    while self.state.accumulator.step_count < len(self.batches) and self.state.progress < 1:
                        if self.checkpointer.is_due(end_of_epoch=False):
                            self._save_checkpoint()
                        with self._state_update_scope():
                            self._run_step()
                    self._read_last_step()
                    evaluation = self._validate_epoch()
                    with self._state_update_scope():
                        evaluation = self._end_epoch(evaluation)
                    if self.state.is_finished or self.checkpointer.is_due(end_of_epoch=True):
                        self._save_checkpoint()
                    callback(self.checkpointer.codec.encode(self.state.history[-1]))
            except KeyboardInterrupt:
                # If another rank reported the signal first, this rank's own must not abort the save.
                with defer_sigint(only_once=True) if self._group.size > 1 else nullcontext():
                    self._save_checkpoint()
                raise
            except Exception as error:
                if self._group.rank or isinstance(error, DivergenceError):  # only rank 0 writes the checkpoint
                    raise
                if isinstance(error, MemoryError):
                    traceback.clear_frames(error.__traceback__)  # frees the failed step's tensors for the save
                    raise MemoryError(
                        f"{str(error).rstrip('.') or 'Out of memory'}. {self._save_after_error()} "
                        "If no more memory can be freed, start a new run with a smaller --batch-size or --size."
                    ) from error
                error.add_note(status := self._save_after_error())
                self.display.print_status(status)
                raise
        return evaluation

    def _save_after_error(self) -> str:
        """Saves the last complete step if possible, and returns a message on where the run can resume."""
        with suppress(Exception):  # the previous checkpoint remains, and the first error is the one to report
            self.optimizer.zero_grad()
            self._save_checkpoint()
        steps, path = self.checkpointer.saved_step_count, self.checkpointer.directory.path
        saved = f"--resume continues from its checkpoint of step {steps:,}" if steps else "It has no checkpoint"
        return f"The run in {path} failed after step {self.state.step_count:,}. {saved}."

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        """Undoes the forward pass of a failed step. The optimizer's own update is atomic."""
        random_state, snapshots = get_rng_state(), [buffer.clone() for buffer in self._buffers]
        try:
            yield
        except Exception:
            with no_grad():
                for buffer, snapshot in zip(self._buffers, snapshots, strict=True):
                    buffer.copy_(snapshot)
            set_rng_state(random_state)
            self._has_unsaved_state = self.state.step_count > self.checkpointer.saved_step_count
            raise

    @contextmanager
    def _state_update_scope(self) -> Iterator[None]:
        """Defers a first Ctrl-C to the end of the block if there is unsaved state. All ranks enter it, or none."""
        with defer_sigint(only_once=True) if self._has_unsaved_state or self._group.size > 1 else nullcontext():
            self._group.all_reduce_scalars()
            self._has_unsaved_state = False
            yield
            self._has_unsaved_state = True

    def _run_step(self) -> None:
        start, state, accumulator = time.monotonic(), self.state, self.state.accumulator
        midpoint = max(state.progress, (state.step_count + 0.5) / self._total_steps)
        lr_scale = schedule.compute_lr_scale(midpoint, self.config.warmup)
        size = schedule.compute_input_size(midpoint, self.config.start_size, self.config.preprocessing.size)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_scale * group["peak_lr"]
        with self._roll_back_on_error():
            batch = self.batches.batch(len(state.history), accumulator.step_count, size, self._rows)
            with _allow_tf32() if self.config.precision == "tf32" else nullcontext():
                step: _LaunchedStep | None = _LaunchedStep(state.step_count + 1, batch, *self._update_weights(batch))
        if self._defers_reads:
            step, self._unread_step = self._unread_step, step
        sums = self._read_step_sums(step)

        now = time.monotonic()
        # Rank 0's clock drives the schedule of all ranks.
        clock = (0, 0) if self._group.rank else (now - self.start_time, now - start)
        loss, metric_sum, elapsed, duration = self._group.all_reduce_scalars(*sums, *clock)
        if step:
            self._accumulate_step_sums(step, loss, metric_sum)
        state.step_count, accumulator.step_count = state.step_count + 1, accumulator.step_count + 1
        accumulator.seconds += duration
        accumulator.lr, accumulator.size = lr_scale * self.config.lr, size
        if self.deadline:
            state.progress = self.deadline.advance_progress(state.progress, elapsed, duration)
        state.progress = max(state.progress, state.step_count / self._total_steps)
        self._show_step_progress(duration, size)

    def _read_step_sums(self, step: _LaunchedStep | None) -> tuple[float, float]:
        """Waits for `step`, and returns its loss and its metric summed over this rank's rows."""
        if step is None or not self._rows:
            return 0.0, 0.0
        return step.mean_loss.item() * len(self._rows), self.task.sum_metric(step.outputs.numpy(), step.batch)

    def _accumulate_step_sums(self, step: _LaunchedStep, loss: float, metric_sum: float) -> None:
        if not math.isfinite(loss):
            cause = f"The loss became {'NaN' if math.isnan(loss) else 'infinite'}"
            raise self._make_divergence_error(cause, step.number)
        self.state.accumulator.loss += loss / self.batches.batch_size
        self.state.accumulator.metric += metric_sum / self.batches.batch_size

    def _read_last_step(self) -> None:
        """Adds a deferred step's results to `state`, which is incomplete without them."""
        if step := self._unread_step:
            start, sums = time.monotonic(), self._read_step_sums(step)
            with defer_sigint():
                self._accumulate_step_sums(step, *sums)
                self.state.accumulator.seconds += time.monotonic() - start
                self._unread_step = None

    def _update_weights(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns this rank's outputs and loss."""
        with local_rows_scope(self._rows), autocast(enabled=self.config.precision == "bf16"):
            outputs = self._replica(self._to_tensor(batch.images))
            loss = self.task.compute_loss(outputs, self._to_tensor(batch.targets), self.config.label_smoothing)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return outputs.detach(), loss.detach()

    def _to_tensor(self, values: Array | Tensor) -> Tensor:
        return values if isinstance(values, Tensor) else tensor(values, device=self._device)

    def _show_step_progress(self, duration: float, size: Size) -> None:
        state, final = self.state, self.config.preprocessing.size
        self._step_time = min(duration * 2, 0.9 * self._step_time + 0.1 * duration) if self._step_time else duration
        growth = schedule.compute_mean_area(state.progress, self.config.start_size, final) / math.prod(size)
        remaining = (self._total_steps - state.step_count) * self._step_time * growth
        if self.deadline:
            remaining = min(remaining, self.deadline.get_remaining_seconds(time.monotonic() - self.start_time))
        throughput = self.batches.batch_size / max(self._step_time, 1e-9)
        if read_count := state.accumulator.step_count - self._defers_reads:
            self._mean_loss_note = f"loss {state.accumulator.loss / read_count:.3f}, "
        note = f"{self._mean_loss_note}{throughput:,.0f} images/s, {format_duration(remaining)} left"
        self._update_progress(state.progress, 1, note)

    def _validate_epoch(self) -> Any:
        """Does not modify `state`, so Ctrl-C is safe at any point."""
        state, is_last = self.state, self.state.progress >= 1
        is_full = is_last or bool(self.config.patience)
        size = self.config.preprocessing.size if is_full else state.accumulator.size
        is_converged = state.step_count >= (_MIN_STEPS_FOR_SAVING if is_last else _MIN_STEPS_FOR_VALIDATION)
        # A cached tail starts with pretrained statistics, which suffice for the learning curves.
        is_needed = is_last or (self.validation and (is_full or not self.config.views))
        if self.batch_norms and not is_converged and is_needed:
            steps = range(min(len(self.batches), _STATISTICS_BATCH_COUNT))
            batches = (self.batches.batch(len(state.history), step, size, self._rows).images for step in steps)
            recompute_running_statistics(self._replica, self.batch_norms, map(self._to_tensor, batches))
        if not self.validation:
            return None
        # Validation that only feeds the learning curves is limited to a small fraction of the epoch's cost.
        batch_count = len(self.validation) if is_full else max(4, math.ceil(len(self.batches) / 5))
        evaluation = evaluate_batches(self.config, self.validation, self._show_validation_progress, batch_count, size)
        if not math.isfinite(evaluation.loss):
            raise self._make_divergence_error("The validation loss became NaN or infinite", state.step_count)
        return evaluation

    def _show_validation_progress(self, done: int, total: int) -> None:
        self._update_progress(self.state.progress, 1, f"validating {done}/{total}")

    def _end_epoch(self, evaluation: Any) -> Any:
        """Returns `evaluation`, or None if the run ends by restoring earlier weights."""
        state, row = self.state, self._summarize_epoch(evaluation)
        state.history.append(row)
        state.accumulator = EpochAccumulator()
        self._track_best_epoch()
        stale_count = len(state.history) - state.best_epoch
        state.is_finished = state.progress >= 1 or stale_count == self.config.patience
        self.display.print_status(_format_epoch(row, self.config.epochs, self.task.primary_metric))
        if state.is_finished:
            if stale_count and state.best_weights:
                self.display.print_status(f"No improvement since epoch {state.best_epoch}; restoring its weights.")
                self.network.load_state_dict(state.best_weights)
                evaluation = None
            state.best_weights = None
        if not self._group.rank:
            self.checkpointer.directory.write_metrics(self.checkpointer.codec.encode(state.history))
        return evaluation

    def _summarize_epoch(self, evaluation: Any) -> EpochMetrics:
        accumulator = self.state.accumulator
        return EpochMetrics(
            epoch=len(self.state.history) + 1,
            step_count=self.state.step_count,
            size=min(accumulator.size),
            lr=accumulator.lr,
            loss=accumulator.loss / accumulator.step_count,
            metric=accumulator.metric / accumulator.step_count,
            validation_loss=evaluation.loss if evaluation else None,
            validation_metric=getattr(evaluation, self.task.primary_metric.name) if evaluation else None,
            validation_image_count=len(evaluation.samples) if evaluation else None,
            images_per_second=accumulator.step_count * self.batches.batch_size / max(accumulator.seconds, 1e-9),
            seconds=time.monotonic() - self.start_time,
        )

    def _track_best_epoch(self) -> None:
        """The learning rate decays to zero, so without early stopping the last epoch counts as the best."""
        state = self.state
        if self.config.patience:
            sign = 1 if self.task.primary_metric.higher_is_better else -1
            scores = [(sign * (row.validation_metric or 0), -(row.validation_loss or 0)) for row in state.history]
            if scores[-1] in scores[:-1] or scores[-1] < max(scores):
                return
            state.best_weights = copy.deepcopy(self.network.state_dict())
        state.best_epoch = len(state.history)

    def _save_checkpoint(self) -> None:
        if self._group.rank or not self._has_unsaved_state:
            return
        self._read_last_step()
        # The step that makes the weights non-finite has a finite loss.
        if not all(np.isfinite(values.numpy()).all() for values in get_persistent_tensors(self.network).values()):
            raise self._make_divergence_error("The weights became NaN or infinite", self.state.step_count)
        self.state.seconds = time.monotonic() - self.start_time
        self.checkpointer.save(self.state)
        self._has_unsaved_state = False

    def _make_divergence_error(self, cause: str, step: int) -> DivergenceError:
        steps, path = self.checkpointer.saved_step_count, self.checkpointer.directory.checkpoint
        status = f"The last good checkpoint, of step {steps:,}, is {path}." if steps else "There was no checkpoint yet."
        return DivergenceError(
            f"{cause} at step {step:,}, so training stopped. {status} "
            f"Start a new run with a lower learning rate, such as --lr {self.config.lr / 10:g}."
        )


def _format_epoch(row: EpochMetrics, epochs: int | None, metric: Metric) -> str:
    fields = [f"loss {row.loss:.3f}", f"{metric.name} {metric.format_value(row.metric)}"]
    if row.validation_metric is not None:
        fields.append(f"validation {metric.format_value(row.validation_metric)}")
    fields += [f"{row.images_per_second:,.0f} images/s", format_duration(row.seconds)]
    return f"Epoch {row.epoch}{f'/{epochs}' if epochs else ''}: {', '.join(fields)}"


def evaluate_batches(
    config: ResolvedConfig,
    batches: Batches,
    progress: Callable[[int, int], object],
    batch_count: int,
    size: Size | None = None,
) -> Any:
    """Returns the task's evaluation of the first `batch_count` batches. Each image is computed by one rank."""
    group, batch_size, device = get_process_group(), batches.batch_size, get_module_device(config.network)
    samples = batches.samples.take(slice(batch_count * batch_size))
    starts = range(0, len(samples), batch_size)
    local_rows = [group.get_local_rows(min(batch_size, len(samples) - start), min_row_count=1) for start in starts]
    indices = np.array([start + row for start, rows in zip(starts, local_rows, strict=True) for row in rows], np.intp)

    # On a device, a short last batch would cost a compilation.
    is_padded = device.type != "cpu" and config.preprocessing.fit != "tile"
    min_row_count = len(group.get_local_rows(batch_size, min_row_count=1)) if is_padded else 0

    def predict(images: Array) -> Array:
        row_count = len(images)
        if row_count < min_row_count:
            images = np.resize(images, (min_row_count, *images.shape[1:]))
        outputs: Tensor = config.tail(tensor(images, device=device))
        return outputs.numpy()[:row_count]

    def iterate_outputs() -> Iterator[Array]:
        for step, rows in enumerate(local_rows):
            progress(step, len(local_rows))
            if rows:
                yield from batches.iterate_outputs(predict, step, size, rows)

    config.network.eval()
    with no_grad():
        metrics = config.task.compute_image_metrics(samples.take(indices), iterate_outputs()) if len(indices) else {}
    index_shards, shards = zip(*(shard for shard in group.all_gather((indices, metrics)) if shard[1]), strict=True)
    order = np.argsort(np.concatenate(index_shards))
    names = [name for name in shards[0] if all(name in shard for shard in shards)]  # a shard may omit optional arrays
    merged = {name: np.concatenate([shard[name] for shard in shards])[order] for name in names}
    return config.task.make_evaluation(samples, **merged)
