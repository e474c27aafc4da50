"""The speed and the accuracy of int8 models. DATA is a directory of labeled photos, with train/ and val/ or test/.

    python -m benchmarks.int8 speed DATA [NETWORK...] [--batch-size 8]
    python -m benchmarks.int8 accuracy DATA [NETWORK...] [--train-images N] [--test-images N]

`speed` times lamina's int8 beside its float32, and beside ONNX Runtime and OpenVINO on lamina's QDQ export.
`accuracy` fits a ridge head on a pretrained network, and scores it before and after quantization.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import lamina
from lamina.data import open_data
from lamina.optim.ridge import fit_ridge
from lamina.quantization import MAX_ERROR, quantize_with_report

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import

SPEED_NETWORKS = ("resnet18", "resnet50", "mobilenetv3_large_100", "unet")
ACCURACY_NETWORKS = ("resnet18", "mobilenetv3_large_100", "convnext_atto")
_UNET_ENCODER, _UNET_CLASS_COUNT = "resnet18", 11
_COOLDOWN_SECONDS = 0.2  # for the last runner's threads to stop spinning
_BATCH_SIZE = 16


def sample_images(samples, count):
    return samples.take(np.random.default_rng(0).permutation(len(samples))[:count])


def iterate_batches(preprocessing, samples):
    for start in range(0, len(samples), _BATCH_SIZE):
        indices = range(start, min(start + _BATCH_SIZE, len(samples)))
        yield np.stack([preprocessing.prepare_input(samples.image(index))[0] for index in indices])


def describe_layers(result):
    return f"{result.int8_weight_count}/{result.int8_input_count}/{result.layer_count}"


def make_peer_runners(module, batch, directory):
    import onnxruntime
    import openvino

    path, thread_count = str(Path(directory, "model.onnx")), lamina.get_num_threads()
    lamina.onnx.export(module, (lamina.tensor(batch),), path, input_names=["x"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options)
    core, settings = openvino.Core(), {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": thread_count}
    model = core.read_model(path)
    model.reshape(list(batch.shape))
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime": lambda: session.run(None, {"x": batch})[0],
        "OpenVINO": lambda: request.infer([batch], share_inputs=True)[0],
    }


def time_runners(runners, round_count, seconds, clock):
    """Returns the median milliseconds of each runner. They take turns, so that drift favors none."""
    samples = {name: [] for name in runners}
    for _ in range(round_count):
        for name, run in runners.items():
            time.sleep(_COOLDOWN_SECONDS)
            run()
            stop = clock() + seconds
            while (start := clock()) < stop:
                run()
                samples[name].append(1e3 * (clock() - start))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_speed(name, dataset, options):
    classifier = lamina.load(_UNET_ENCODER if name == "unet" else name)
    module = classifier.module
    if name == "unet":
        lamina.manual_seed(0)
        module = lamina.models.create(name, encoder=_UNET_ENCODER, pretrained=True, num_classes=_UNET_CLASS_COUNT)
    samples = sample_images(dataset.train, options.calibration_images)
    batches = list(iterate_batches(classifier.preprocessing, samples))
    result, batch = quantize_with_report(module, batches, max_error=options.max_error), np.concatenate(batches)
    batch, int8, float32 = batch[: options.batch_size], lamina.freeze(result.module), lamina.freeze(module)
    runners = {"int8": lambda: int8(batch), "float32": lambda: float32(batch)}
    with tempfile.TemporaryDirectory() as directory:
        peers = make_peer_runners(result.module, batch, directory) if options.peers else {}
    expected = float32(batch)
    errors = {title: np.std(run() - expected) / np.std(expected) for title, run in (runners | peers).items()}
    clock = time.process_time if options.cpu_time else time.perf_counter
    times = time_runners(runners | peers, options.rounds, options.seconds, clock)
    cells = [f"{title} {times[title]:.1f} ms (error {errors[title]:.1%})" for title in times]
    cells.append(f"{times['float32'] / times['int8']:.2f}x float32")
    if peers:
        cells.append(f"{min(times[title] for title in peers) / times['int8']:.2f}x the better peer")
    return f"layers {describe_layers(result)}, {', '.join(cells)}"


def fit_classifier(name, samples):
    pretrained = lamina.load(name)
    module, path = pretrained.module, pretrained.module._lamina_paths.head
    module.set_submodule(path, lamina.nn.Identity())
    features = np.concatenate(list(map(lamina.freeze(module), iterate_batches(pretrained.preprocessing, samples))))
    fit = fit_ridge(features, np.eye(len(samples.classes), dtype=np.float32)[samples.labels])
    head = lamina.nn.Linear(features.shape[1], len(samples.classes))
    head.load_state_dict({"weight": lamina.tensor(fit.weight), "bias": lamina.tensor(fit.bias)})
    module.set_submodule(path, head)
    return lamina.Classifier(module, samples.classes, pretrained.preprocessing)


def measure_accuracy(name, dataset, options):
    classifier = fit_classifier(name, sample_images(dataset.train, options.train_images))
    batches = iterate_batches(classifier.preprocessing, sample_images(dataset.train, options.calibration_images))
    result = quantize_with_report(classifier.module, batches, max_error=options.max_error)
    quantized = lamina.Classifier(result.module, classifier.classes, classifier.preprocessing)
    test, sizes = sample_images(dataset.evaluation_split, options.test_images), []
    with tempfile.TemporaryDirectory() as directory:
        for model in classifier, quantized:
            model.save(path := Path(directory, "model.safetensors"))
            sizes.append(path.stat().st_size)
        before, after = classifier.evaluate(test), lamina.load(path).evaluate(test)
    return (
        f"layers {describe_layers(result)}, error {result.error:.1%}, size {sizes[1] / sizes[0]:.3f}, "
        f"accuracy {before.accuracy:.2%} to {after.accuracy:.2%} on {len(test):,} images, "
        f"{np.sum(before.predicted != after.predicted)} labels changed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["speed", "accuracy"])
    parser.add_argument("data")
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--max-error", type=float, default=MAX_ERROR)
    parser.add_argument("--calibration-images", type=int, default=128)
    parser.add_argument("--train-images", type=int)
    parser.add_argument("--test-images", type=int)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each runner in each round")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    is_speed, dataset = options.measurement == "speed", open_data(options.data)
    print("Layers: with int8 weights / with a quantized input too / all")
    for name in options.networks or (SPEED_NETWORKS if is_speed else ACCURACY_NETWORKS):
        print(f"{name}: {(measure_speed if is_speed else measure_accuracy)(name, dataset, options)}", flush=True)


if __name__ == "__main__":
    main()
