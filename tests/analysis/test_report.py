"""The HTML page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from better_compact.core import markup
from better_compact.core.refs import ref_of
from support.claude_history import add_session, attachment, skill_list
from support.hosts.base import require
from support.recorded import record, run
from support.steps import Pause, Prompt, Step, chores, log, shell

HOSTILE = '\n</pre></details><script>document.title="owned"</script><img src=x onerror="document.title=1">{{ 7*7 }}'
SESSION = [
    Prompt("Fix the importer."),
    Step([shell(f"echo {HOSTILE}", HOSTILE + log(0, 60))]),
    *chores(14, start=1),
    Pause(900),
    *chores(30, start=15),
]


@pytest.fixture
def page(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, env={"HOME": str(tmp_path)}, timeout=120_000)
        yield browser.new_page(offline=True)
        browser.close()


def visit(page, file, *options):
    output, requests = file.with_suffix(".html"), []
    run("report", file, "--output", output, *options)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(output.as_uri())
    assert requests == [output.as_uri()]


def open_original(page, text):
    original = page.locator("pre.original", has_text=text)
    assert not original.is_visible()
    for details in original.locator("xpath=ancestor::details").all():
        details.locator("> summary").click()
    assert original.is_visible()
    return original.text_content()


def test_the_page_plots_both_sizes_marks_cuts_and_opens_originals_as_text(tmp_path, page):
    visit(page, record(tmp_path / "session.json", SESSION), "--window", 20_000)
    whole, ours = (page.locator(f"polyline.{name}").bounding_box()["height"] for name in ("whole", "ours"))
    assert whole > 2 * ours > 0
    assert page.locator("line.expiry").count() == 1
    assert page.locator("circle.cut").count() == page.locator("#cuts tr").count() - 1 >= 2
    assert "cold cache" in page.inner_text("#cuts")
    assert "collapsed runs" in page.inner_text("#stages")
    assert open_original(page, "job 0 wrote batch 59").endswith(HOSTILE + log(0, 60))
    assert page.title() == "Better Compact: session.json"
    assert page.locator("script, img").count() == 0


@pytest.mark.parametrize("options", [[], ["--aggressive", "--target-tokens", 3_000]])
def test_stubs_that_a_file_already_holds_open_from_the_archive(tmp_path, page, options):
    copy = tmp_path / "copy.json"
    run("compact", record(tmp_path / "session.json", SESSION), "--output", copy, "--window", 20_000, *options)
    visit(page, copy)
    assert open_original(page, "job 3 wrote batch 0 in").endswith(log(3, 60))


def test_the_page_splits_the_fixed_part_and_shows_its_names_as_text(tmp_path, page):
    instructions = attachment("instructions", files=[{"path": HOSTILE, "content": "Be brief. " * 200}])
    visit(page, add_session(tmp_path, skill_list({"audit": "zeppelins"}), instructions))
    assert page.locator("#fixed tr", has_text="owned").count() == 1 and page.locator("script, img").count() == 0
    assert "no use seen" in page.locator("#fixed tr", has_text="skills").inner_text()
    assert '"skillOverrides": {"audit": "off"}' in page.inner_text("#unused")


def test_the_page_never_replaces_the_session(tmp_path):
    file = record(tmp_path / "session.json", SESSION)
    before = file.read_bytes()
    assert "the session itself" in run("report", file, "--output", file, code=1)
    assert file.read_bytes() == before


def test_a_stub_that_a_tool_printed_opens_nothing_of_another_session(tmp_path):
    run("compact", record(tmp_path / "theirs.json", SESSION), "--window", 20_000)
    stub = markup.stub_line("ok", ref := ref_of(log(3, 60).encode()))
    assert run("recall", ref).startswith("job 3 wrote")
    mine = record(tmp_path / "mine.json", [Prompt("Look."), Step([shell("cat theirs.json", stub)]), Step(text="Seen.")])
    run("report", mine, "--output", output := tmp_path / "mine.html")
    assert ref in output.read_text() and "job 3 wrote" not in output.read_text()
