"""Side models for tests, and a session that only folding can make small enough."""

import re
import threading

from support.model_server import Reply, ToolCall
from support.steps import Prompt, Step, log, shell

TASK = "Make the nightly export finish before dawn."
SUMMARY_LABEL = "A side model's summary"
DEADLINE = 60
"""Seconds. No test should come near it."""


def shaped(**points):
    """A reply with all six headings. Each argument is the list of points under one of them."""
    headings = {
        "decisions": "Decisions",
        "files": "Files and symbols",
        "errors": "Errors verbatim",
        "failures": "What failed and why",
        "constraints": "Constraints",
        "next": "Next step",
    }
    return "\n".join(
        "\n".join([f"## {heading}", *(f"- {point}" for point in points.get(key, ["None"]))])
        for key, heading in headings.items()
    )


def faithful_reply(prompt):
    """Names the first and the last stage that the prompt tells of."""
    stages = [int(number) for number in re.findall(r"[Ss]tage (\d+)", prompt)]
    return shaped(decisions=[f"Worked from stage {min(stages)} to stage {max(stages)}."], next=["Time the export."])


class SideModel:
    """A transport that records what it is asked. While `gate` is closed, it answers nothing."""

    def __init__(self, answer=faithful_reply):
        self.answer = answer
        self.requests = []
        self.gate = threading.Event()
        self.gate.set()

    def __call__(self, request):
        self.requests.append(request)
        assert self.gate.wait(DEADLINE)
        return self.answer(request.prompt)

    @property
    def prompts(self):
        return "\n".join(request.prompt for request in self.requests)


def stages(count, *, start=0):
    """Steps that talk a lot, which no stub can shorten. The middle of each one's output holds a `needle`."""
    talk = "I weighed the order of the batches against their size, and settled on doing the large ones first. " * 8
    return [
        Step(
            [shell(f"./export {n}", f"{log(n, 10)}\n{needle(n)}\n{log(n + 1, 10)}")],
            f"Stage {n}: {talk}",
            f"Thought {n}.",
        )
        for n in range(start, start + count)
    ]


def needle(stage):
    return f"checksum of shard {stage} is {stage * 7919 + 10_007}"


def history_of(dialect, events):
    """The messages of a session that nothing has compacted."""
    history, calls = dialect.opening(), 0
    for event in events:
        if isinstance(event, Prompt):
            history += dialect.prompt(event.text)
            continue
        answered = [(f"call_{calls + n}", call) for n, call in enumerate(event.calls)]
        calls += len(answered)
        native = [ToolCall(call.name, call.arguments, call_id) for call_id, call in answered]
        history += dialect.reply(dialect.request(history), Reply(event.text, native, event.thinking))
        history += dialect.results(answered) if answered else []
    return history


def long_history(dialect, count=40):
    return history_of(dialect, [Prompt(TASK), *stages(count)])


def eventually(condition):
    pause = threading.Event()
    for _ in range(DEADLINE * 100):
        if condition():
            return True
        pause.wait(0.01)
    return False
