"""What happens in a made-up session, in no format's terms."""

import random
from dataclasses import dataclass, field

from hypothesis import strategies as st


@dataclass(frozen=True)
class Prompt:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict
    output: str
    failed: bool = False


@dataclass(frozen=True)
class Step:
    """One model reply, with the results of its calls."""

    calls: list[Call] = field(default_factory=list)
    text: str = ""
    thinking: str | None = None


@dataclass(frozen=True)
class Pause:
    seconds: float


def source(seed, lines):
    return "\n".join(f"def handle_{seed}_{n}(request): return lookup(request, {seed * 31 + n})" for n in range(lines))


def read(path, first=1, last=60, *, seed=None, whole=False):
    seed = sum(path.encode()) if seed is None else seed
    numbered = list(enumerate(source(seed, last).split("\n"), 1))[first - 1 :]
    arguments = {"file_path": path} if whole else {"file_path": path, "offset": first, "limit": last - first + 1}
    return Call("Read", arguments, "\n".join(f"{number}\t{line}" for number, line in numbered))


def edit(path, old, new):
    return Call("Edit", {"file_path": path, "old_string": old, "new_string": new}, f"The file {path} was updated.")


def shell(command, output, *, failed=False):
    return Call("Bash", {"command": command}, f"Exit code 1\n{output}" if failed else output, failed)


def log(seed, lines):
    return "\n".join(f"job {seed} wrote batch {n} in {seed * 7 + n} ms" for n in range(lines))


def chores(count, *, lines=60, start=0):
    """Steps whose output nothing needs again."""
    return [Step([shell(f"./job {n}", log(n, lines))]) for n in range(start, start + count)]


def todos(*titles):
    return Call("TodoWrite", {"todos": [{"content": title, "status": "pending"} for title in titles]}, "Noted.")


_AWKWARD = [
    "",
    "数据已写入缓存。",
    "half an emoji \ud83d",
    "a\r\nb\x00c",
    "=== call bc:1 9 ===",
    "9f86d081884c7d65" * 9,
]


def sessions():
    """Sessions of a few times a 6,000-token window."""
    rates = st.sampled_from([0, 0.15, 0.6])
    kinds = st.lists(st.sampled_from(sorted(_MAKERS)), min_size=1, unique=True)
    return st.builds(random_session, st.integers(0, 2**32), st.integers(15, 45), kinds, rates, rates, rates)


def session_for(name):
    """One of `sessions()`, always the same for a name."""
    rng = random.Random(name)
    kinds, rates = rng.sample(sorted(_MAKERS), rng.randint(1, len(_MAKERS))), rng.choices([0, 0.15, 0.6], k=3)
    return random_session(rng.random(), rng.randint(15, 45), kinds, *rates)


def random_session(seed, steps, kinds, prompt_rate, thinking_rate, pause_rate):
    rng = random.Random(seed)
    events = [Prompt("Ask before you edit anything under deploy/.")]
    for n in range(steps):
        thinking = f"Thought {n}: {log(n, rng.choice([1, 12]))}" if rng.random() < thinking_rate else None
        calls = [_MAKERS[rng.choice(kinds)](rng, n * 10 + k) for k in range(rng.choice([1, 1, 1, 3]))]
        events.append(Step(calls, rng.choice(["", f"Working on part {n}."]), thinking))
        if rng.random() < prompt_rate / 2:
            events += [Step(text=f"Part {n} is done.", thinking=thinking), Prompt(f"Typed {n}: {rng.choice(_AWKWARD)}")]
        if rng.random() < pause_rate / 2:
            events.append(Pause(rng.choice([10, 1_000])))
    return events


def _path(rng):
    return f"/project/src/part_{rng.randrange(4)}.py"


_MAKERS = {
    "read": lambda rng, n: read(_path(rng), rng.choice([1, 11]), rng.choice([20, 50]), seed=n),
    "whole": lambda rng, n: read(_path(rng), 1, 30, seed=n, whole=True),
    "edit": lambda rng, n: edit(_path(rng), source(n, rng.choice([1, 8])), source(n + 1000, rng.choice([1, 15]))),
    "run": lambda rng, n: shell(f"./job {n}", log(n, rng.choice([1, 60])) + rng.choice(_AWKWARD)),
    "fail": lambda rng, n: shell(f"pytest -k case_{n}", f"{log(n, 30)}\nFAILED test_{n}", failed=True),
    "huge": lambda rng, n: shell(f"./dump {n}", log(n, rng.choice([5, 5, 5, 700]))),
    "plot": lambda rng, n: Call("plot", {"points": [n * x for x in range(rng.choice([2, 200]))]}, "Drawn."),
    "todo": lambda rng, n: todos(f"Finish part {n}", f"Check part {n}"),
}
