"""The strings that files store, by Python name. A name without an entry is stored as it is.

When you rename an op or a field of a stored record, add its old name here. Never change a value.
"""

OP_NAMES = {
    "add_centered": "add_centred",
    "inv_std": "inverse_deviation",
    "nll": "surprise",
    "norm_backward_reduce": "centred_sums",
    "safe_sqrt": "root",
    "scalar": "number",
    "scaled_uniform": "between",
    "shifted_exp": "exp_of_gap",
    "slice_scatter": "paste",
    "softmax_cross_entropy": "softmax_surprise",
}
FIELD_NAMES = {
    "coefficient": "per_image",
    "is_reversed": "backwards",
    "offset": "plus",
    "pad_begin": "before",
    "pad_end": "after",
    "slices": "spans",
}
# Execution hints, which version 1 files contain. They are derived again when the graph runs.
IGNORED_FIELDS = frozenset({"steady", "coarse", "compute_dtype"})

PYTHON_OP_NAMES = {stored: name for name, stored in OP_NAMES.items()}
PYTHON_FIELD_NAMES = {stored: name for name, stored in FIELD_NAMES.items()}
