"""Trained classifiers: loading, prediction, evaluation and export."""

from lamina.tasks.classification.classifier import Classifier
from lamina.tasks.classification.evaluation import Evaluation
from lamina.tasks.classification.label_audit import SuspectLabel, find_suspect_labels
from lamina.tasks.classification.prediction import Prediction
from lamina.tasks.embedding import Embeddings, embed_images
from lamina.tasks.loading import load, load_classifier

__all__ = [
    "Classifier",
    "Embeddings",
    "Evaluation",
    "Prediction",
    "SuspectLabel",
    "embed_images",
    "find_suspect_labels",
    "load",
    "load_classifier",
]
