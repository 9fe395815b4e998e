// What the child holds of one history, and the patches that it gave for it.

export class Mirror {
  /** Calls for one session take turns, since each delta builds on the last. */
  turn = Promise.resolve();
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
      at < held.length && same(message, held[at]) ? held[at] : (changed[at] = copy(message)),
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
    return known.slice(0, last + 1).every((message, at) => same(messages[at], message));
  }

  /** `messages` itself where there is no patch. A null in a patch is the host's own object. */
  patched(messages) {
    const { patches } = this.#lastValid;
    if (!patches.size) return messages;
    const outgoing = [];
    messages.forEach((message, at) => {
      const patch = patches.get(at);
      if (!patch) outgoing.push(message);
      else for (const piece of patch) outgoing.push(piece ? copy(piece) : message);
    });
    return outgoing;
  }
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

function same(value, held) {
  if (value === held) return true;
  if (typeof value !== "object" || typeof held !== "object" || value === null || held === null) return false;
  if (Array.isArray(value)) {
    return Array.isArray(held) && value.length === held.length && value.every((inner, at) => same(inner, held[at]));
  }
  let count = 0;
  for (const key in value) {
    if (!same(value[key], held[key]) || (value[key] === undefined && !(key in held))) return false;
    count++;
  }
  for (const _ in held) count--;
  return count === 0 && !Array.isArray(held);
}
