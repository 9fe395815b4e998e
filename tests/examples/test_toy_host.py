import sys

from support.model_server import LongTask
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.sandbox import REPO

WITH_ONE_MORE_LINE = """
from better_compact.registry import HOSTS
HOSTS["toy"] = "toy_host"
from better_compact.cli import main
main()
"""


def test_toy_host_is_added_by_one_line_and_compacts_a_long_run(sandbox, server):
    def better_compact(*arguments):
        # With no real host on the PATH for `doctor` to start.
        return sandbox.run(sys.executable, "-B", "-c", WITH_ONE_MORE_LINE, *arguments, env={"PATH": ""}).stdout

    server.window, task = 16_000, LongTask(READING, sandbox.project, 32_000, step_tokens=1_200)
    server.script = then_recall(task)
    sandbox.env |= {"PYTHONPATH": str(REPO / "examples"), "WINDOW": "16000"}
    sandbox.env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "dummy"}
    better_compact("install", "toy")

    result = sandbox.run(sys.executable, "-B", "-m", "toy_host.program", "Read every part.")

    assert (result.stdout.strip(), result.stderr) == (task.facts[0], "")
    assert_stayed_within_window(server, task)
    assert "Toy loads" in better_compact("doctor")
    better_compact("uninstall", "toy")
    assert list(sandbox.home.glob(".toy/plugins/*")) == []
