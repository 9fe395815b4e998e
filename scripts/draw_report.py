"""Redraw docs/report.png from the demo's session. It needs the dev extra and Chromium."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from better_compact.demo import write_session

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"

with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
    session, report = write_session(Path(home, "demo.jsonl")), Path(home, "report.html")
    command = [sys.executable, "-m", "better_compact", "report", session.name, "--output", report]
    subprocess.run(command, cwd=home, env={"HOME": home}, check=True)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), env={"HOME": home})
    page = browser.new_page(offline=True, viewport={"width": 1040, "height": 725})
    page.goto(report.as_uri())
    page.screenshot(path=PICTURE)
