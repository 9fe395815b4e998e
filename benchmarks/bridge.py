"""The time that the bridge adds to a replayed request, from the shim's call to the patched messages."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure import Measurement, Skipped
from better_compact.hosts.omp.host import HOST as OMP
from better_compact.hosts.pi.host import HOST as PI
from better_compact.hosts.pi.host import PiFamilyHost

RUNTIMES = Path(__file__).resolve().parents[1] / ".hosts" / "bin"
LIMIT_MS = 10
STEPS, ROUNDS = 1_000, 60
WINDOWS = (200_000, 1_000_000)

SCRIPT = """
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
const times = [];
let patched;
for (let round = 0; round <= rounds; round++) {
  history.push(...step(steps + round, 10));
  // Both hosts hand a hook its own copy.
  const given = structuredClone(history), started = performance.now();
  const { messages, result } = await bridge.transform("prepare", { ...facts, now: Date.now() }, given);
  times.push(performance.now() - started);
  patched ??= Object.keys(result.patches).length;
  if (messages === given || (round && Object.keys(result.patches).length)) throw new Error("That was no replay.");
}
console.log(JSON.stringify({ times, patched, bytes: JSON.stringify(history).length }));
"""


def measure() -> list[Measurement]:
    return [replay(host, runtime, window) for host, runtime in ((PI, "node"), (OMP, "bun")) for window in WINDOWS]


def replay(host: PiFamilyHost, runtime: str, window: int) -> Measurement:
    if not (RUNTIMES / runtime).exists():
        raise Skipped(f"{runtime} is not installed: run `make hosts`")
    with tempfile.TemporaryDirectory() as home:
        host.shim.install(folder := Path(home, "shim"))
        (folder / "benchmark.mjs").write_text(SCRIPT)
        command = [RUNTIMES / runtime, folder / "benchmark.mjs", *map(str, (STEPS, ROUNDS, window))]
        run = json.loads(subprocess.check_output(command, cwd=home, env={"HOME": home}))
    first, *replays = run["times"]
    name = f"{host.title}, {run['bytes'] / 1e6:.1f} MB in a {window // 1000}k window, median replay"
    detail = f"{run['patched']:,} messages patched; the first request, which plans, took {first / 1000:.1f} s"
    return Measurement(name, statistics.median(replays), LIMIT_MS, "ms", detail)
