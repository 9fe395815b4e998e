"""Runs the replay judge, and prints each session's bill in absolute terms before the judge's own totals."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "shared" / "judge"))

import replay

_load, _figures_of, _outputs = replay.load, replay.figures_of, []


def _noting_the_output(path):
    recording = _load(path)
    _outputs.append(sum(usage.get("output_tokens", 0) for usage in recording.usage.values()) * replay.OUTPUT_PRICE)
    return recording


def _with_the_bills(tally):
    if _outputs:
        print(json.dumps([tally["bill"], tally["baseline"], _outputs.pop()]))
    return _figures_of(tally)


replay.load, replay.figures_of = _noting_the_output, _with_the_bills
replay.main()
