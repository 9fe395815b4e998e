import sys

import pytest

from support.model_server import NOTE, LongTask
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.sandbox import REPO


@pytest.mark.parametrize(
    ("example", "model"),
    [
        ("anthropic_loop.py", "claude-opus-5-5"),
        ("openai_loop.py", "gpt-5.5"),
        ("langchain_agent.py", "anthropic:claude-opus-5-5"),
        ("openai_agent.py", "gpt-5.5"),
        ("pydantic_agent.py", "anthropic:claude-opus-5-5"),
    ],
)
def test_example_runs_twice_its_window_and_recalls(sandbox, server, example, model):
    server.window, server.anthropic.binds_thinking = 16_000, True
    task = LongTask(READING, sandbox.project, 32_000, step_tokens=1_200)
    server.script = then_recall(task)
    env = {"MODEL": model, "WINDOW": "16000", "ANTHROPIC_API_KEY": "dummy", "OPENAI_API_KEY": "dummy"}
    env |= {"ANTHROPIC_BASE_URL": server.url, "OPENAI_BASE_URL": f"{server.url}/v1"}

    result = sandbox.run(sys.executable, "-B", REPO / "examples" / example, "Read every part", env=env)

    assert (result.stdout.strip(), result.stderr) == (task.facts[0], "")
    assert_stayed_within_window(server, task)
    assert NOTE in server.requests[-1].text
