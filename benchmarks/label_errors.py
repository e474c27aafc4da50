"""Changes 5% of a data set's labels at random, and measures how many `lamina check --labels` ranks first.

python benchmarks/label_errors.py DATA [--seeds N] [--model NAME]
"""

import argparse

import numpy as np

from lamina.data import audit, open_data
from lamina.tasks.classification.label_audit import DEFAULT_BACKBONE, extract_features, rank_labels

ERROR_FRACTION, REVIEW_FACTOR = 0.05, 1.5


def measure_recall(features, labels, groups, seed):
    """Returns the fraction of the changed labels among the first `REVIEW_FACTOR` times that many suspects."""
    random, class_count = np.random.default_rng(seed), labels.max() + 1
    changed = random.choice(len(labels), round(ERROR_FRACTION * len(labels)), replace=False)
    noisy = labels.copy()
    noisy[changed] = (labels[changed] + random.integers(1, class_count, len(changed))) % class_count
    suspects, _, _ = rank_labels(features, noisy, groups)
    return np.isin(changed, suspects[: int(REVIEW_FACTOR * len(changed))]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--model", default=DEFAULT_BACKBONE)
    arguments = parser.parse_args()
    splits = list(audit(open_data(arguments.data)).clean.parts.values())
    features = extract_features(splits, arguments.model)
    labels = np.concatenate([samples.labels for samples in splits])
    clusters = np.concatenate([samples.clusters for samples in splits])
    recalls = [measure_recall(features, labels, clusters, seed) for seed in range(arguments.seeds)]
    print(f"{len(labels):,} images: mean recall {np.mean(recalls):.1%}, from {min(recalls):.1%} to {max(recalls):.1%}")


if __name__ == "__main__":
    main()
