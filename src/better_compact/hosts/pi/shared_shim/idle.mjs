// Asks Python whether the cache has expired: on a timer while the session is idle, and before a message.

/** The replies and refreshes, on any branch, from this model's last good reply on. They lack their content. */
export function cacheEntries({ sessionManager, model: current }) {
  const entries = sessionManager.getEntries();
  const isLastUse = ({ message: { role, provider, model, stopReason } = {} }) =>
    role === "assistant" && provider === current?.provider && model === current?.id && stopReason !== "error";
  return entries
    .slice(Math.max(entries.findLastIndex(isLastUse), 0))
    .filter((entry) => entry.type === "usage" || entry.message?.role === "assistant")
    .map((entry) => {
      const { role, kind, provider, model, stopReason, timestamp } = entry.message ?? entry;
      return { role, kind, provider, model, stopReason, timestamp };
    });
}

export class IdleWatch {
  #companion;
  #timer;
  #round = 0;

  constructor(companion) {
    this.#companion = companion;
  }

  /** A timer that touches a closed session's context crashes pi. */
  stop() {
    clearTimeout(this.#timer);
    this.#round++;
  }

  async check(moment = "waiting") {
    this.stop();
    const companion = this.#companion;
    const round = this.#round;
    try {
      if (!companion.ctx?.hasUI) return;
      const { compact, wait } = await this.#ask(moment, this.#isBusy());
      if (round !== this.#round) return;
      if (compact && this.#isBusy()) await this.check();
      else if (compact) companion.say((await companion.compact()).text);
      else if (wait !== null) this.#timer = setTimeout(() => this.check(), wait * 1000).unref();
    } catch (error) {
      if (round === this.#round) companion.failed(error, `Idle compaction failed. ${error.message}`);
    }
  }

  /** Compacts if the cache has expired. Returns the error if that fails, and the message is then to be held. */
  async beforeMessage(joinsRun) {
    const companion = this.#companion;
    // Without Python nothing says that the cache has expired, so the message goes out.
    const due = await this.#ask("message", joinsRun).catch(() => null);
    if (!due?.compact) return null;
    try {
      companion.say((await companion.compact()).text);
      return null;
    } catch (error) {
      return error;
    }
  }

  /** For the host's `input` event. True if the message was held. */
  async holds({ text, images, source, streamingBehavior }) {
    const error = await this.beforeMessage(Boolean(streamingBehavior) || this.#isBusy());
    if (!error) return false;
    // Another extension's message has no editor to return to.
    if (source === "extension") this.#companion.warn(`Idle compaction failed. ${error.message}`);
    else this.hold(error, text, images?.length ?? 0);
    return source !== "extension";
  }

  hold(error, text, images) {
    const { ctx, host } = this.#companion;
    if (!ctx) return;
    const attach = images ? ` Attach its ${images} image${images === 1 ? "" : "s"} again.` : "";
    const retry = ctx.hasUI ? `It is back in the editor: Enter retries.${attach}` : "Run the command again to retry.";
    const off = "To send without compacting, turn idle compaction off (idle.enabled in /better-compact-settings).";
    const cause = `Your message was not sent: the prompt cache has expired, and compacting failed. ${error.message}`;
    this.#companion.say(`${cause} ${retry} ${off}`, "error");
    if (ctx.hasUI) host.returnToEditor(ctx, [text, ctx.ui.getEditorText()].filter(Boolean).join("\n"));
    else host.failRun();
  }

  #ask(moment, busy) {
    return this.#companion.call("idle", { moment, busy });
  }

  #isBusy() {
    const { ctx } = this.#companion;
    return !ctx.isIdle() || ctx.hasPendingMessages();
  }
}
