"""What a network costs, what it has learned, and why it fails.

Each tool returns data that can draw itself: `.figure()`, `.save(path)`, or inline in a notebook. None alters a model.
"""

from lamina.analysis.attribution import explain
from lamina.analysis.diagnosis import Diagnosis
from lamina.analysis.diagnostics import diagnose
from lamina.analysis.explanation import Explanation, Explanations
from lamina.analysis.feature_maps import Maps, activation_maps, dense_matrix, first_filters
from lamina.analysis.feature_visualization import Features, features
from lamina.analysis.image_filters import Filtered, filter_image
from lamina.analysis.model_summary import Summary, summary

__all__ = [
    "Diagnosis",
    "Explanation",
    "Explanations",
    "Features",
    "Filtered",
    "Maps",
    "Summary",
    "activation_maps",
    "dense_matrix",
    "diagnose",
    "explain",
    "features",
    "filter_image",
    "first_filters",
    "summary",
]
