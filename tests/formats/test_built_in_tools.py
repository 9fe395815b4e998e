"""OpenAI's built-in tools, whose items have fixed shapes, and audio."""

import base64
import random

import pytest

from better_compact import Compactor
from support.steps import log

TASK = {"role": "user", "content": "Fix the importer."}


def noise(seed):
    return base64.b64encode(random.Random(seed).randbytes(60_000)).decode()


def pair(kind, n, call, output):
    frame = {"call_id": f"call_{n}", "status": "completed"}
    return [{"type": kind, **frame, **call}, {"type": f"{kind}_output", **frame, "output": output}]


def shell(n):
    output = [{"stdout": log(n, 60), "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    return pair("shell_call", n, {"action": {"commands": [f"./job {n}"]}}, output)


def patch(n):
    return pair("apply_patch_call", n, {"operation": {"type": "create_file", "path": f"{n}", "diff": log(n, 60)}}, "")


def click(n):
    screenshot = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{noise(n)}"}
    return pair("computer_call", n, {"action": {"type": "click", "button": "left", "x": n, "y": 1}}, screenshot)


def drawing(n):
    picture = {"type": "image_generation_call", "id": f"ig_{n}", "status": "completed", "result": noise(n)}
    return [picture, {"role": "user", "content": f"Another, number {n}"}]


@pytest.mark.parametrize("step", [shell, patch, click, drawing])
def test_their_steps_leave_whole_and_the_rest_is_unchanged(tmp_path, step):
    history = [TASK, *(item for n in range(40) for item in step(n))]

    result = Compactor(window=20_000, home=tmp_path).prepare(history, format="openai-responses")

    assert result.report.tokens_after <= result.report.target < result.report.raw_tokens
    items = [item for item in result.messages if "role" not in item]
    assert items and all(item in history for item in items)
    ids = [item["call_id"] for item in items if "call_id" in item]
    assert ids[::2] == ids[1::2]


def test_a_folded_screenshot_is_recalled(tmp_path):
    compactor = Compactor(window=20_000, home=tmp_path)
    compactor.prepare([TASK, *(item for n in range(40) for item in click(n))], format="openai-responses")
    step = compactor.recall(compactor.search("action.x: 0")[0].ref)
    assert compactor.recall(step.rpartition(" ")[2].rstrip("]")) == f"data:image/png;base64,{noise(0)}"


def test_spoken_words_stay_and_are_not_counted_as_text(tmp_path):
    audio = {"type": "input_audio", "input_audio": {"data": noise(1), "format": "wav"}}
    history = [{"role": "user", "content": [audio]}, {"role": "assistant", "content": "Heard."}, TASK]
    assert Compactor(window=20_000, home=tmp_path).prepare(history, format="openai-chat").messages == history
