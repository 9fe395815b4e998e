// What the child holds of one history, and the patches that it gave for it.

export class Mirror {
  /** Calls for one session take turns, since each delta builds on the last. */
  turn = Promise.resolve();
  /** The host's own objects, while a call that carried them is under way. */
  messages = null;
  #revision = null;
  #known = [];
  #patches = new Map();
  #lastValid = { known: [], patches: new Map() };

  /** Hosts hand over fresh objects and edit old ones, so messages are compared by value. */
  deltaTo(messages, revision) {
    const base = this.#revision;
    const held = base === null ? [] : this.#known;
    const changed = {};
    this.#known = messages.map((message, at) =>
      at < held.length && same(message, held[at]) ? held[at] : traceOf((changed[at] = copy(message))),
    );
    if (base === null) this.#patches = new Map();
    // Until the child confirms, nothing is known of what it holds.
    this.#revision = null;
    return { base, revision, length: messages.length, changed };
  }

  confirm(revision, changes) {
    this.#revision = revision;
    if (!changes) return;
    const entries = Object.entries(changes);
    if (entries.length) this.#patches = new Map(this.#patches);
    for (const [at, patch] of entries) patch ? this.#patches.set(Number(at), patch) : this.#patches.delete(Number(at));
    this.#lastValid = { known: this.#known, patches: this.#patches };
  }

  /** Whether the last patches were made for the messages that still stand in their range. */
  stillFits(messages) {
    const { known, patches } = this.#lastValid;
    let last = -1;
    for (const at of patches.keys()) last = Math.max(last, at);
    return known.slice(0, last + 1).every((trace, at) => same(messages[at], trace));
  }

  /** `messages` itself where there is no patch. */
  patched(messages) {
    const { patches } = this.#lastValid;
    return patches.size ? applied(messages, (at) => patches.get(at)) : messages;
  }
}

/** A null in a patch is the host's own object. */
export function applied(messages, patchAt) {
  const outgoing = [];
  messages.forEach((message, at) => {
    const patch = patchAt(at);
    if (!patch) outgoing.push(message);
    else for (const piece of patch) outgoing.push(piece ? copy(piece) : message);
  });
  return outgoing;
}

/** Copies the containers and shares the strings. */
function copy(value) {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(copy);
  if (typeof value.toJSON === "function") return value.toJSON();
  const fields = { ...value };
  for (const key in fields) if (typeof fields[key] === "object") fields[key] = copy(fields[key]);
  return fields;
}

const OBJECT = Symbol(), ARRAY = Symbol(), END = Symbol();

/** Every key and value in order. One flat list is quicker to compare with than a copy. */
function traceOf(value, trace = []) {
  if (typeof value !== "object" || value === null) {
    trace.push(value);
  } else if (Array.isArray(value)) {
    trace.push(ARRAY, value.length);
    for (const inner of value) traceOf(inner, trace);
  } else {
    trace.push(OBJECT);
    for (const key in value) {
      trace.push(key);
      traceOf(value[key], trace);
    }
    trace.push(END);
  }
  return trace;
}

const same = (value, trace) => follow(value, trace, 0) === trace.length;

/** Where the trace goes on after `value`, or -1 if they differ. */
function follow(value, trace, at) {
  if (typeof value !== "object" || value === null) return value === trace[at] ? at + 1 : -1;
  if (Array.isArray(value)) {
    if (trace[at++] !== ARRAY || trace[at++] !== value.length) return -1;
    for (let n = 0; n < value.length && at >= 0; n++) at = follow(value[n], trace, at);
    return at;
  }
  if (trace[at++] !== OBJECT) return -1;
  for (const key in value) if (trace[at] !== key || (at = follow(value[key], trace, at + 1)) < 0) return -1;
  return trace[at] === END ? at + 1 : -1;
}
