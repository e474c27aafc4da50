"""Hypothesis settings and strategies for the fuzz tests. `LAMINA_TEST_FILES` sets the example count of each."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

deterministic_settings = settings(
    max_examples=int(os.environ.get("LAMINA_TEST_FILES", 100)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

_SPLICES = st.binary(max_size=4) | st.sampled_from(
    [b",", b";", b"\t", b'"', b"\n", b"\r", b"\0", b" ", b"-", b".", b"e9", b"/", b"..", b"\\", b"\xff\xff\xff\xff"]
)


@st.composite
def corrupt_bytes(draw, content):
    """Deletes, overwrites or inserts up to three byte ranges in `content`."""
    mutated = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start, splice = draw(st.integers(0, len(mutated))), draw(_SPLICES)
        mutated[start : start + draw(st.sampled_from([len(splice), 0, 1, 40, len(content)]))] = splice
    return bytes(mutated)
