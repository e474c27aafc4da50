"""report.html as Chromium draws it."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from report_cases import write_sample_report

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_draws_and_runs_nothing(tmp_path):
    write_sample_report(page := tmp_path / "report.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += ["--enable-logging=stderr", "--window-size=1100,2400", f"--screenshot={tmp_path / 'page.png'}"]
    completed = subprocess.run(
        [BROWSER, *flags, "--dump-dom", page.as_uri()], capture_output=True, encoding="utf-8", timeout=120, check=True
    )
    assert "CONSOLE" not in completed.stderr  # where it would report anything that the page's policy blocked
    assert re.search(r"<title>&lt;script&gt;.*: training report</title>", completed.stdout)
    assert completed.stdout.count("<polyline") == 4
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    # Only the thumbnails, which are noise, have any green in them.
    assert (pixels[..., 1] - pixels[..., [0, 2]].max(axis=2) > 60).sum() > 10_000
