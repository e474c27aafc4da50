"""Times runners in turns, each in a process of its own, so that drift and idle threads favor nobody."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import time
from pkgutil import resolve_name

import numpy as np

# PyTorch is up to 25% faster when freed memory stays with the process.
TUNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
TWO_AT_ONCE = "lamina, two at once"  # this runner has a twin that does the same work at the same time
_COOLDOWN_SECONDS = 0.06  # for the last runner's threads to stop spinning
_AGREEMENT = 1e-3  # between float32 libraries, after an optimizer step; the tests hold 1e-4 against float64
_BFLOAT16_AGREEMENT = 5e-2


class _Session:
    """A runner's side of the pipe."""

    def set_up(self, workload, runner, case):
        """`workload` is a function of `runners`, or `module:function`."""

        self.run_once = None  # the last case's memory goes first
        self.run_once = resolve_name(workload if ":" in workload else f"benchmarks.compare.runners:{workload}")(
            runner, case
        )
        self.run_once()
        result = self.run_once()
        return np.array(result.detach().numpy() if hasattr(result, "detach") else result)

    def time_round(self, seconds):
        samples, stop = [], time.perf_counter() + seconds
        while not samples or time.perf_counter() < stop:
            start = time.perf_counter()
            self.run_once()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    def get_peak_mib(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _serve_requests(pipe):
    session = _Session()
    while message := pipe.recv():
        pipe.send(getattr(session, message[0])(*message[1:]))


class _RunnerProcess:
    def __init__(self, environment, has_replica=False):
        context, outside = multiprocessing.get_context("spawn"), dict(os.environ)
        self._pipe, their_end = context.Pipe()
        os.environ.update(environment)
        self._process = context.Process(target=_serve_requests, args=(their_end,))
        self._process.start()
        os.environ.clear()
        os.environ.update(outside)
        their_end.close()
        self._replica = _RunnerProcess(environment) if has_replica else None

    def send_request(self, *message):
        time.sleep(_COOLDOWN_SECONDS)
        pipes = [self._pipe, *([self._replica._pipe] if self._replica else [])]
        for pipe in pipes:
            pipe.send(message)
        first, *_ = [pipe.recv() for pipe in pipes]
        return first

    def stop(self):
        with contextlib.suppress(OSError):  # it may have failed
            self._pipe.send(None)
        self._process.join()
        if self._replica:
            self._replica.stop()


def _check_agreement(results, workload, case):
    ours = results["lamina"]
    for title, theirs in results.items():
        error = np.abs(theirs - ours).max() / np.abs(ours).max()
        uses_bf16 = title == "OpenVINO default" or workload == "train_under_autocast"
        if not error < (_BFLOAT16_AGREEMENT if uses_bf16 else _AGREEMENT):
            raise SystemExit(f"{title} disagrees with lamina on {case}: relative difference {error:.1e}")


def compare_runners(workload, cases, runner_specs, rounds, seconds):
    """`runner_specs` maps a title to (runner, environment). Yields each case with milliseconds and peak MiB by title.

    Peak memory covers all cases so far.
    """
    running = {
        title: _RunnerProcess(environment, title == TWO_AT_ONCE) for title, (_, environment) in runner_specs.items()
    }
    try:
        for case in cases:
            results = {
                title: running[title].send_request("set_up", workload, runner_specs[title][0], case)
                for title in running
            }
            _check_agreement(results, workload, case)
            round_times = [
                {title: each.send_request("time_round", seconds) for title, each in running.items()}
                for _ in range(rounds)
            ]
            times = {
                title: 1e3 * statistics.median(times_by_title[title] for times_by_title in round_times)
                for title in running
            }
            yield case, times, {title: each.send_request("get_peak_mib") for title, each in running.items()}
    finally:
        for runner in running.values():
            runner.stop()
