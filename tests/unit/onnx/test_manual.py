import io
import json
import re
import threading
from http.client import HTTPConnection
from wsgiref.simple_server import make_server

import pytest
from classifier_cases import make_classifier, make_images
from doc_examples import EXAMPLES, ROOT
from PIL import Image


def test_the_manual_lists_the_supported_ops():
    pytest.importorskip("onnx")
    from lamina.onnx.importer import SUPPORTED_OPS

    paragraph = (ROOT / "docs/onnx.md").read_text("utf-8").partition("### Supported ops\n\n")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", paragraph)) == SUPPORTED_OPS


def post(port, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def test_the_server_example_labels_an_image_and_survives_a_bad_request(tmp_path, monkeypatch):
    (example,) = [block for block in EXAMPLES["onnx.md"] if "make_server" in block]
    assert len(list(filter(None, example.splitlines()))) == 10
    monkeypatch.chdir(tmp_path)
    (model := make_classifier()).save("runs/birds/model.safetensors")
    Image.fromarray(make_images(1)[0]).save(file := io.BytesIO(), "PNG")
    exec(example, names := {"__name__": "example"})
    with make_server("127.0.0.1", 0, names["app"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            responses = [post(server.server_port, body) for body in (b"", b"no image", file.getvalue())]
        finally:
            server.shutdown()
    assert [status for status, _ in responses] == [400, 400, 200] and responses[1][1]["error"]
    expected, actual = model.predict(file.getvalue()), responses[2][1]
    assert (actual["label"], actual["probability"]) == (expected.label, pytest.approx(expected.probability, 1e-4))
