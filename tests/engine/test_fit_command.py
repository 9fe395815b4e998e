"""`better-compact fit`, as a process."""

import json
import subprocess
import sys

import pytest

from better_compact import fit
from support.dialects import AnthropicDialect, ResponsesDialect
from support.model_server import Fault, Reply
from support.side_model import DEADLINE, SUMMARY_LABEL, faithful_reply, long_history

HISTORY = long_history(ResponsesDialect(), 70)


@pytest.fixture
def run(throwaway_home, tmp_path):
    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, "-m", "better_compact", "fit", *map(str, arguments)],
            env={"HOME": str(throwaway_home), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    return run


@pytest.fixture
def file(tmp_path):
    return written(tmp_path / "history.json", HISTORY)


def written(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def size_of(items):
    return fit(items, 10**9).report.tokens_before


def test_history_goes_to_standard_output_and_the_file_is_left_alone(run, file):
    done = run(file)

    assert done.returncode == 0
    assert 15_000 < size_of(json.loads(done.stdout)) <= 20_000
    assert f"{size_of(HISTORY):,} -> {size_of(json.loads(done.stdout)):,} tokens" in done.stderr
    assert json.loads(file.read_text()) == HISTORY


def test_history_that_fits_comes_back_byte_for_byte(run, file, tmp_path):
    assert "Nothing was removed" in run(file, "--context-limit", 10**6, "--output", "out.json").stderr
    assert (tmp_path / "out.json").read_bytes() == file.read_bytes()


def test_json_lines_stay_lines_and_can_be_replaced(run, tmp_path):
    path = tmp_path / "history.jsonl"
    path.write_bytes("\r\n\r\n".join(map(json.dumps, HISTORY)).encode("utf-8-sig"))

    report = json.loads(run(path, "--context-limit", 3_000, "--output", path, "--json").stderr)

    assert size_of([json.loads(line) for line in path.read_bytes().splitlines()]) == report["tokens_after"] <= 3_000


def test_request_body_keeps_its_other_fields(run, tmp_path):
    body = {"model": "claude-opus-5-5", "system": "Be kind.", "messages": long_history(AnthropicDialect())}

    fitted = json.loads(run(written(tmp_path / "body.json", body), "--context-limit", 5_000).stdout)

    assert {**fitted, "messages": None} == {**body, "messages": None}
    assert size_of(fitted["messages"]) <= 5_000
    assert '"thinking"' not in json.dumps(fitted)


def test_budget_that_cannot_be_met_replaces_nothing(run, file, tmp_path):
    output = written(tmp_path / "out.json", "precious")

    done = run(file, "--context-limit", 100, "--output", output)

    assert (done.returncode, done.stdout, output.read_text()) == (1, "", '"precious"')
    assert "context_limit is 100" in done.stderr


def test_configuration_is_read_by_this_process_and_a_bad_file_is_reported(run, file, throwaway_home, tmp_path):
    bad = written(tmp_path / "xdg/ochat/context_compaction.json", {"context_limit": -1})
    written(throwaway_home / ".ochat/context_compaction.json", {"context_limit": 4_000})

    done = run(file, XDG_CONFIG_HOME=str(tmp_path / "xdg"))

    assert f"Warning: Skipped {bad}: context_limit must be a positive integer" in done.stderr
    assert "limit of 4,000" in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ('[{"role": "user"', "not valid JSON"),
        ('{"role": "user", "content": "a"}\n{"role": "us\n', "Line 2"),
        ('[{"type": "function_call"}]', "Message 0"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_bad_file_gets_its_cause(run, file, content, cause):
    file.write_text(content)

    done = run(file)

    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def side_model(server):
    return {"provider": "openai", "model": "local", "baseUrl": server.url, "apiKeyEnv": "SIDE_KEY", "window": 100_000}


def test_side_model_of_the_global_settings_writes_the_summary(run, file, server, throwaway_home):
    server.script = lambda request: Reply(faithful_reply(request.text))
    written(throwaway_home / ".better-compact/settings.json", {"sideModel": side_model(server), "summaryEffort": "low"})

    assert "apiKeyEnv" in run(file).stderr
    assert SUMMARY_LABEL not in run(file, "--no-summaries").stdout
    assert not server.requests
    done = run(file, SIDE_KEY="dummy")

    assert SUMMARY_LABEL in done.stdout
    assert "Summaries: 1 (1 call, " in done.stderr
    (request,) = server.requests
    assert (request.headers["authorization"], request.body["reasoning_effort"]) == ("Bearer dummy", "low")


def test_side_model_that_fails_is_a_warning(run, file, server, throwaway_home):
    server.script = lambda request: Fault(403, message="No \x1b[2J credit")
    written(throwaway_home / ".better-compact/settings.json", {"sideModel": side_model(server)})

    done = run(file, SIDE_KEY="dummy")

    assert size_of(json.loads(done.stdout)) <= 20_000
    assert "403: No \\x1b[2J credit" in done.stderr


def test_project_cannot_name_a_side_model(run, file, server, tmp_path):
    for name in (".better-compact/settings.json", ".pi/better-compact.json", "better-compact.json"):
        written(tmp_path / name, {"sideModel": side_model(server)})

    assert run(file, SIDE_KEY="dummy").returncode == 0
    assert not server.requests
