// One Python process, and the calls in flight to and from it.
import { spawn } from "node:child_process";

const VERSION = 1;
const STDERR_KEPT = 2000;

export class BridgeError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
    this.isUnreachable = code === "died" || code === "deadline";
  }
}

export class Child {
  alive = true;
  /** Calls that have run out of time since the child last said anything. */
  missed = 0;
  /** Whether it ended before it said anything, as one does whose Python has moved. */
  neverRan = false;
  #wasHeard = false;
  /** For each of its calls that says how many seconds it may take, when those end. */
  #excuses = new Map();
  #lastExcuse = 0;
  #process;
  #handlers;
  #lastId = 0;
  #awaited = new Map();
  #running = new Map();
  #pieces = [];
  #stderr = "";

  constructor([program, ...args], handlers, isFallback = false) {
    this.#handlers = handlers;
    // The fallback is a script, which cannot be given -E to keep a project's modules from standing in for ours.
    const env = { ...process.env, PYTHONPATH: undefined, PYTHONHOME: undefined };
    const options = { stdio: "pipe", windowsHide: true, ...(isFallback && { env }) };
    const child = (this.#process = spawn(program, args, options));
    child.on("error", (error) => this.#end(`Python did not start (${error.message}).`));
    child.on("close", (code, signal) => {
      const cause = this.#stderr.trim().split("\n").at(-1) || signal || `exit code ${code}`;
      this.#end(`Python stopped (${cause}).`);
    });
    // A broken pipe is followed by "close".
    child.stdin?.on("error", () => {});
    child.stdout?.setEncoding("utf8").on("data", (text) => this.#read(text));
    child.stderr?.setEncoding("utf8").on("data", (text) => (this.#stderr = (this.#stderr + text).slice(-STDERR_KEPT)));
    // Only a call's own timer keeps the host alive, so a print run can always end.
    for (const handle of [child, child.stdin, child.stdout, child.stderr]) handle?.unref?.();
  }

  /** Time that the child spends waiting for the host's model counts against no call, since they all may wait on it. */
  get excusedUntil() {
    return Math.max(this.#lastExcuse, ...this.#excuses.values());
  }

  call(method, params, deadline, signal) {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const id = ++this.#lastId;
      this.#write({ id, method, params });
      const settle = (error, result) => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", abort);
        this.#awaited.delete(id);
        error ? reject(error) : resolve(result);
      };
      const giveUp = (code, message) => {
        this.#write({ id, cancel: true });
        settle(new BridgeError(code, message));
      };
      const abort = () => giveUp("aborted", "Cancelled.");
      const expire = () => {
        const left = this.excusedUntil + deadline - performance.now();
        if (this.excusedUntil && left > 0) return void (timer = setTimeout(expire, Math.min(left, deadline)));
        this.missed++;
        giveUp("deadline", `Python did not answer in ${Math.round(deadline / 100) / 10} s.`);
      };
      let timer = setTimeout(expire, deadline);
      signal?.addEventListener("abort", abort);
      this.#awaited.set(id, settle);
    });
  }

  /** The child ends when its input does. `force` is for one that no longer listens. */
  stop({ force = false, code = "aborted" } = {}) {
    this.#end("Python was stopped.", code);
    force ? this.#process.kill("SIGKILL") : this.#process.stdin?.end();
  }

  #end(message, code = "died") {
    if (this.alive) this.neverRan = code === "died" && !this.#wasHeard;
    this.alive = false;
    for (const settle of this.#awaited.values()) settle(new BridgeError(code, message));
    for (const controller of this.#running.values()) controller.abort();
  }

  #write(fields) {
    if (this.alive) this.#process.stdin?.write(`${JSON.stringify({ v: VERSION, ...fields })}\n`);
  }

  #read(text) {
    const lines = text.split("\n");
    const unfinished = lines.pop();
    for (const line of lines) this.#take(this.#pieces.splice(0).join("") + line);
    this.#pieces.push(unfinished);
  }

  #take(line) {
    let fields;
    try {
      fields = JSON.parse(line);
    } catch {
      // A wrapper script or a site hook may print before the child takes over its output.
      return;
    }
    const { id, method, params, cancel, error, result } = fields ?? {};
    this.missed = 0;
    this.#wasHeard = true;
    if (cancel) this.#running.get(id)?.abort();
    else if (method) this.#serve(id, method, params);
    else this.#awaited.get(id)?.(error && new BridgeError(error.code, error.message), result);
  }

  async #serve(id, method, params) {
    const controller = new AbortController();
    this.#running.set(id, controller);
    const endExcuse = () => this.#excuses.delete(id) && (this.#lastExcuse = performance.now());
    if (params?.seconds) this.#excuses.set(id, performance.now() + params.seconds * 1000);
    controller.signal.addEventListener("abort", endExcuse);
    try {
      this.#write({ id, result: await this.#handlers[method](params, controller.signal) });
    } catch (error) {
      this.#write({ id, error: { code: "failed", message: String(error?.message ?? error) } });
    } finally {
      this.#running.delete(id);
      endExcuse();
    }
  }
}
