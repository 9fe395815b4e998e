"""A long task for agents whose one tool is `read_file`."""

import re

from support.model_server import LongTask, Reply, ToolCall, Tools, prefix_changes

READING = Tools(
    shell=lambda command: ToolCall("read_file", {"path": command.split()[-1]}),
    read=lambda path: ToolCall("read_file", {"path": str(path)}),
)


def then_recall(task: LongTask):
    """After the task, search for its first fact, recall the match, and answer with the line that was found."""
    asked = []

    def script(request):
        if not asked and (reply := task(request)).calls:
            return reply
        asked.append(request)
        newest = request.results[-1].text
        if len(asked) == 1:
            return Reply(calls=[ToolCall("recall", {"query": "checksum of part 0"})])
        if len(asked) == 2:
            return Reply(calls=[ToolCall("recall", {"ref": re.search(r"bc:\d+", newest)[0]})])
        return Reply(re.search(r"The checksum.*", newest)[0])

    return script


def assert_stayed_within_window(server, task):
    """Twice the window went by with no refusal, no summary by the host, and few breaks of the cache."""
    requests = server.agent_requests
    assert task.raw_tokens >= 2 * server.window
    assert server.refusals == server.summary_requests == []
    assert 1 <= len(prefix_changes(requests)) <= len(requests) // 4
