"""The CPU time that the bridge adds to a request, from the shim's call to the patched messages.

The unit is the time that the host takes to turn the same history into JSON, as it does for every request.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Measurement, Skipped
from better_compact.hosts.omp.host import HOST as OMP
from better_compact.hosts.pi.host import HOST as PI
from better_compact.hosts.pi.host import PiFamilyHost

RUNTIMES = Path(__file__).resolve().parents[1] / ".hosts" / "bin"
MOST_FOR_A_REPLAY = 2.5
MOST_FOR_THE_FIRST = {"node": 75, "bun": 350}
"""The first request includes starting Python, and planning a cut of the whole history.

pi's limit is a target: what that request once took, in this unit. Bun's unit is not Node's.
"""
STEPS, ROUNDS = 1_000, 60
WINDOWS = (200_000, 1_000_000)

SCRIPT = """
import { readFileSync } from "node:fs";
import { Bridge } from "./bridge.mjs";
import installed from "./installed.mjs";

const [steps, rounds, contextWindow] = process.argv.slice(2).map(Number);
const text = (text) => ({ type: "text", text });
const lines = (n, count) => Array.from({ length: count }, (_, at) => `step ${n} line ${at} holds words of its own`);
const step = (n, count) => [
  {
    role: "assistant",
    content: [text(`Step ${n}`), { type: "toolCall", id: `c${n}`, name: "bash", arguments: { command: `make ${n}` } }],
    api: "anthropic-messages", provider: "anthropic", model: "m", stopReason: "toolUse", timestamp: n,
    usage: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0, cost: { input: 0, output: 0, total: 0 } },
  },
  { role: "toolResult", toolCallId: `c${n}`, content: [text(lines(n, count).join("\\n"))], details: {}, timestamp: n },
];
const history = [{ role: "user", content: [text("Build everything")], timestamp: 0 }];
for (let n = 0; n < steps; n++) history.push(...step(n, 115));

const bridge = new Bridge(installed, {
  deadline: 300_000,
  handlers: { recordedRefs: () => [] },
  view: (message) => (message.details ? { ...message, details: undefined } : message),
  onProblem: (problem) => (console.error(problem), process.exit(1)),
});
const facts = {
  session: "s", project: process.cwd(), agentDir: process.cwd(), private: true,
  model: { provider: "anthropic", id: "m", contextWindow },
};
// Oh My Pi, which runs under Bun, gives its system prompt with each call. In pi it is the first message.
const prompt = lines(0, 1_500).join("\\n");
if (process.versions.bun) facts.fixed = [prompt];
else history.unshift({ role: "system", content: prompt, timestamp: 0 });
const { pid } = await bridge.call("hello");
const own = () => Object.values(process.cpuUsage()).reduce((sum, micro) => sum + micro / 1000, 0);
// The 14th and 15th fields count hundredths of a second.
const childs = () => readFileSync(`/proc/${pid}/stat`, "utf8").split(" ").slice(13, 15).reduce((a, b) => a + 10 * b, 0);
const times = [], units = [], ofChild = [];
let patched;
for (let round = 0; round <= rounds; round++) {
  history.push(...step(steps + round, 10));
  // Both hosts hand a hook its own copy.
  const given = structuredClone(history), started = own();
  const { messages, result } = await bridge.transform("prepare", { ...facts, now: Date.now() }, given);
  times.push(own() - started);
  ofChild.push(childs());
  const before = own();
  JSON.stringify(given);
  units.push(own() - before);
  patched ??= Object.keys(result.patches).length;
  if (messages === given || (round && Object.keys(result.patches).length)) throw new Error("That was no replay.");
}
console.log(JSON.stringify({ times, units, ofChild, patched, bytes: JSON.stringify(history).length }));
"""


def measure() -> list[Measurement]:
    hosts = (PI, "node"), (OMP, "bun")
    return [figure for host, runtime in hosts for window in WINDOWS for figure in replay(host, runtime, window)]


def replay(host: PiFamilyHost, runtime: str, window: int) -> list[Measurement]:
    if sys.platform != "linux":
        raise Skipped("it reads the child's CPU time from /proc")
    if not (RUNTIMES / runtime).exists():
        raise Skipped(f"{runtime} is not installed: run `make hosts`")
    with tempfile.TemporaryDirectory() as home:
        host.shim.install(folder := Path(home, "shim"))
        (folder / "benchmark.mjs").write_text(SCRIPT)
        command = [RUNTIMES / runtime, folder / "benchmark.mjs", *map(str, (STEPS, ROUNDS, window))]
        run = json.loads(subprocess.check_output(command, cwd=home, env={"HOME": home}))
    (first, *replays), child = run["times"], run["ofChild"]
    first += child[0]
    name = f"{host.title}, {run['bytes'] / 1e6:.1f} MB in a {window // 1000}k window"
    median, unit = statistics.median(replays) + (child[-1] - child[0]) / ROUNDS, statistics.median(run["units"])
    detail = f"{median:.1f} ms, with {run['patched']:,} messages patched"
    return [
        Measurement(f"{name}, a replay", median / unit, MOST_FOR_A_REPLAY, "x JSON", detail),
        Measurement(
            f"{name}, first request",
            first / unit,
            MOST_FOR_THE_FIRST[runtime],
            "x JSON",
            f"{first / 1000:.1f} s",
        ),
    ]
