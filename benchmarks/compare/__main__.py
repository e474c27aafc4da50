"""Benchmarks lamina against its peers, checks that their outputs agree, and writes the table and the chart."""

import argparse
import json
import os
from pathlib import Path

from benchmarks.compare import machine, tables
from benchmarks.compare.layers import LAYERS, OPTIMIZERS
from benchmarks.compare.networks import MODERN_NETWORKS, NETWORKS
from benchmarks.compare.timing import TUNED_ALLOCATOR, TWO_AT_ONCE, compare_runners

AVX2 = {
    "NUMBA_CPU_FEATURES": "+avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
_FOR_AVX512 = ("train-avx2", "freeze-avx2", "openvino-default", "autocast")  # elsewhere they run only when named


def _make_runners(*names, **environment):
    return {name: (name, environment | ({} if name.startswith("lamina") else TUNED_ALLOCATOR)) for name in names}


def _make_sections(quick):
    """name: (the job, its cases, the runners). Runners whose names start with lamina are ours."""
    compiled, ncnn = ([], []) if quick else (["torch.compile"], ["ncnn"])
    sized = [f"{name}, {size}" for name in [*LAYERS, *OPTIMIZERS] for size in ("small", "large")]
    zoo = [name for name, network in NETWORKS.items() if network.in_zoo]
    threads = {
        "lamina, one thread": ("lamina", {"OMP_NUM_THREADS": "1"}),
        "lamina, 4 threads a core": ("lamina", {"OMP_NUM_THREADS": str(4 * os.cpu_count())}),
        TWO_AT_ONCE: ("lamina", {}),
    }
    return {
        "train": ("train", NETWORKS, _make_runners("lamina", "lamina, loss read first", "PyTorch", *compiled)),
        "freeze": ("predict", NETWORKS, _make_runners("lamina", "ONNX Runtime", "OpenVINO")),
        "freeze-1": ("predict_one", NETWORKS, _make_runners("lamina", "ONNX Runtime", "OpenVINO", *ncnn)),
        "no-grad": ("no_grad", NETWORKS, _make_runners("lamina", "PyTorch")),
        "layers": ("layer", sized, _make_runners("lamina", "PyTorch", "PyTorch, other settings")),
        "memory": (
            "train",
            ["resnet18", "resnet50", *MODERN_NETWORKS],
            _make_runners("lamina", "lamina, loss read first") | {"PyTorch": ("PyTorch", {})},
        ),
        "threads": ("train", ["lenet", "vgg-small", "resnet18"], _make_runners("lamina") | threads),
        "train-avx2": ("train", NETWORKS, _make_runners("lamina", "PyTorch", **AVX2)),
        "freeze-avx2": ("predict", NETWORKS, _make_runners("lamina", "OpenVINO", **AVX2)),
        "openvino-default": ("predict", NETWORKS, _make_runners("lamina", "OpenVINO default")),
        "autocast": ("train_under_autocast", zoo, _make_runners("lamina", "PyTorch")),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of: {', '.join(_make_sections(True))}, limits, start; default all"
    )
    parser.add_argument("--only", nargs="+", help="cases whose names start with one of these")
    parser.add_argument(
        "--quick", action="store_true", help="leave out torch.compile and ncnn, which are slow to set up"
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runner takes")
    parser.add_argument("--seconds", type=float, default=0.25, help="the least length of a turn")
    parser.add_argument("--record", type=Path, help="a JSON file that keeps results, so that sections can run apart")
    parser.add_argument(
        "--page", type=Path, help="a Markdown file whose marked tables, and the chart beside it, to rewrite"
    )
    options = parser.parse_args()

    sections = _make_sections(options.quick)
    results = json.loads(options.record.read_text()) if options.record and options.record.exists() else {}
    everything = [name for name in [*sections, "limits", "start"] if machine.has_avx512() or name not in _FOR_AVX512]
    for name in options.sections or everything:
        if name in sections:
            workload, cases, runner_specs = sections[name]
            cases = [case for case in cases if not options.only or case.startswith(tuple(options.only))]
            for batch in [[case] for case in cases] if name == "memory" else [cases]:
                for case, times, memory in compare_runners(
                    workload, batch, runner_specs, options.rounds, options.seconds
                ):
                    results.setdefault(name, {})[case] = memory if name == "memory" else times
        else:
            results[name] = {"limits": machine.measure_limits, "start": machine.measure_start_up}[name]()
        print(f"\n{name}\n\n{tables.format_table(name, results)}", flush=True)
        if options.record:
            options.record.write_text(json.dumps(results, indent=1))
    if options.page:
        tables.rewrite_page(options.page, results)


if __name__ == "__main__":
    main()
