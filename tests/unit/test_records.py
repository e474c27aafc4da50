import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import pytest

from lamina.records import Minimum, RecordCodec, decode_record


class Point(NamedTuple):
    size: tuple[int, int]
    weight: Annotated[float, Minimum(0)] | None = None


@dataclass
class Polygon:
    name: str
    points: list[Point]


def test_records_round_trip_through_their_stored_keys():
    codec, polygon = RecordCodec({"points": "corners"}, {"obsolete"}), Polygon("a", [Point((1, 2), 0.5), Point((3, 4))])
    stored = codec.encode(polygon)
    assert stored == {"name": "a", "corners": [{"size": [1, 2], "weight": 0.5}, {"size": [3, 4], "weight": None}]}
    assert codec.decode(Polygon, stored | {"obsolete": 1}) == polygon


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"size": [1, "2"]}, "points.size: expected int but got '2'"),
        ({"size": [1, 2**63]}, "points.size: expected int"),
        ({"size": [1]}, "points.size: expected tuple"),
        ({"size": [1, 2], "weight": -1}, "points.weight=-1 is not at least 0"),
        ({"size": [1, 2], "weight": math.nan}, "points.weight=nan"),
        ({"size": [1, 2], "color": 1}, "unknown field 'color'"),
        ({"weight": 1}, "required field among size"),
    ],
)
def test_an_invalid_field_is_named(point, message):
    with pytest.raises(ValueError, match=message):
        decode_record(Polygon, {"name": "a", "points": [point]})
