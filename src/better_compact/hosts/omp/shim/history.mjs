// The history as it would stand without our compaction entries, which exist only for Oh My Pi's own count.

export const isOurs = (entry) => entry.type === "compaction" && entry.details?.betterCompact === 1;

export const matches = (message, { role, timestamp }) => message?.role === role && message.timestamp === timestamp;

export class History {
  #build;
  #covered = {};

  constructor(buildSessionContext) {
    this.#build = (entries) => buildSessionContext(entries).messages;
  }

  whole(ctx) {
    return this.#build(ctx.sessionManager.getBranch().map(disarmed));
  }

  /** A request's messages, with our entry's text replaced by what it covers. The same array if there is none. */
  expanded(ctx, messages) {
    const at = messages.findIndex((message) => message.role === "compactionSummary");
    if (at < 0) return messages;
    const branch = ctx.sessionManager.getBranch();
    const entry = branch.findLast((each) => each.type === "compaction");
    if (!entry || !isOurs(entry)) return messages;
    if (this.#covered.entry !== entry) this.#covered = { entry, messages: this.#before(branch, entry) };
    const covered = this.#covered.messages;
    // The host marks the messages that it is given, so each request gets its own.
    return covered ? messages.toSpliced(at, 1, ...covered.map((message) => ({ ...message }))) : messages;
  }

  #before(branch, entry) {
    const first = branch.find((each) => each.id === entry.firstKeptEntryId)?.message;
    const messages = this.#build(branch.slice(0, branch.indexOf(entry)).map(disarmed));
    const cut = first ? messages.findIndex((message) => matches(message, first)) : -1;
    return cut < 0 ? null : messages.slice(0, cut);
  }
}

function disarmed(entry) {
  return isOurs(entry) ? { type: "custom", id: entry.id, parentId: entry.parentId } : entry;
}
