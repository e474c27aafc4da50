import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from report_cases import NAMES, write_sample_report

from lamina.report import charts


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    write_sample_report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert {*NAMES[:3], "猫 café\\x1b\\udcff"} <= set(page.texts)
    for tag, attributes in page.tags:
        assert tag not in ("script", "link", "a")
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", "data:image/").startswith("data:image/")


def test_the_matrix_has_true_classes_in_rows(tmp_path):
    evaluation = write_sample_report(tmp_path / "report.html", "abc")
    table = re.search(r'id="matrix".*?</table>', (tmp_path / "report.html").read_text("utf-8"), re.DOTALL)[0]
    cells = [int(text or 0) for text in re.findall(r"<td[^>]*>(\d*)</td>", table)]
    assert cells == evaluation.confusion.ravel().tolist() != evaluation.confusion.T.ravel().tolist()


def test_a_thousand_classes_make_a_small_page(tmp_path):
    evaluation = write_sample_report(tmp_path / "report.html", [f"class {index}" for index in range(1000)], epochs=500)
    assert (tmp_path / "report.html").stat().st_size < 400_000
    (uri,) = (
        attributes["src"] for _, attributes in Page(tmp_path / "report.html").tags if attributes.get("id") == "map"
    )
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))
    np.testing.assert_array_equal(pixels.min(axis=2) < 255, evaluation.confusion > 0)


def test_one_perfect_epoch_without_validation_is_labeled_as_such(tmp_path):
    write_sample_report(tmp_path / "report.html", "ab", epochs=1, error_rate=0, has_validation=False)
    text = "".join(Page(tmp_path / "report.html").texts)
    assert "No images were held out" in text
    assert "There are none." in text


@pytest.mark.parametrize("values", [[0.0], [1.0, 1.0], [0.31, 0.999], [0.001, 0.002], [3e9, 0.5, 0.2]])
def test_curves_stay_inside_their_frame(values):
    history = [{"epoch": epoch, "loss": value, "validation_loss": None} for epoch, value in enumerate(values, 1)]
    chart = charts.make_chart(history, "loss")
    assert all(charts.LEFT < x < charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.lines["training"])
    assert len(chart.y_ticks) >= 2 and not chart.y_ticks[0][1].startswith("-")
