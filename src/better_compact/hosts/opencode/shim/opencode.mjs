// What the plugin reads from OpenCode's API, and how it speaks to the person.

const TITLE = "Better Compact";

export async function data(call) {
  const { data, error } = await call;
  if (error) throw new Error(error.data?.message ?? error.message ?? JSON.stringify(error));
  return data;
}

/** A message without the diffs and copies of output that are kept only for display. */
export function view({ info, parts }) {
  return {
    info: typeof info.summary === "object" ? { ...info, summary: undefined } : info,
    parts: parts.map((part) => {
      if (!part.state?.metadata) return part;
      const { exit, loaded, interrupted, output } = part.state.metadata;
      const metadata = { exit, loaded, interrupted, output: interrupted ? output : undefined };
      return { ...part, state: { ...part.state, metadata } };
    }),
  };
}

/** The model of the latest message that names one. */
export function modelOf(messages) {
  const { info } = messages.findLast(({ info }) => info.role === "user") ?? messages.at(-1) ?? {};
  return info && (info.model ?? { providerID: info.providerID, modelID: info.modelID, variant: info.variant });
}

export const isSameModel = (model, other) => ["providerID", "modelID"].every((key) => model?.[key] === other?.[key]);

export class OpenCode {
  config = {};
  #providers;
  #parents = new Map();
  #resume;
  // `opencode run` has nowhere to show a toast.
  #prints = process.argv[2] === "run";

  constructor({ client, directory }) {
    this.client = client;
    this.project = directory;
  }

  session(id) {
    return data(this.client.session.get({ path: { id } }));
  }

  async isBusy(id) {
    return ((await data(this.client.session.status()))[id]?.type ?? "idle") !== "idle";
  }

  /**
   * Turns OpenCode's own compaction off until `resumeOwnCompaction`, which is a moment later.
   * A request of another session may need it just then, so that risk is taken only for a change of model.
   */
  async pauseOwnCompaction(isNewModel) {
    const statuses = isNewModel ? [] : Object.values(await data(this.client.session.status()));
    if (this.#resume || statuses.some(({ type }) => type !== "idle")) return;
    const { config } = this;
    const { compaction } = config;
    config.compaction = { ...compaction, auto: false };
    this.#resume = () => (compaction ? (config.compaction = compaction) : delete config.compaction);
  }

  resumeOwnCompaction() {
    this.#resume?.();
    this.#resume = undefined;
  }

  /** What each call about a session tells Python. A provider's options hold its key, and stay here. */
  async facts(session, { providerID, modelID, variant } = {}) {
    if (!this.#parents.has(session)) this.#parents.set(session, (await this.session(session)).parentID);
    this.#providers ??= (await data(this.client.config.providers())).providers;
    const known = this.#providers.find(({ id }) => id === providerID)?.models[modelID];
    const model = {
      provider: providerID,
      id: modelID,
      variant,
      name: known?.api?.id,
      sdk: known?.api?.npm,
      limit: known?.limit,
      variants: Object.keys(known?.variants ?? {}),
      speed: String(known?.options?.speed ?? known?.options?.serviceTier ?? ""),
      cacheTtl: known?.options?.cacheControl?.ttl,
    };
    const parent = this.#parents.get(session);
    return { session, project: this.project, parent, model, reserved: this.config.compaction?.reserved };
  }

  /** Passes on whatever a result holds for the person. */
  relay(result) {
    // Each toast replaces the one before it.
    if (result?.warnings?.length) this.warn([result.notice, ...result.warnings].filter(Boolean).join("\n"));
    else if (result?.notice) this.toast(result.notice, "info", 8_000);
    if (result?.log) this.#log("info", "request", result.log);
  }

  warn(message) {
    this.#log("warn", message);
    this.toast(message, "warning", 15_000);
  }

  toast(message, variant, duration) {
    this.print(`${TITLE}: ${message}`, process.stderr);
    this.show({ title: TITLE, message, variant, duration });
  }

  show(body) {
    this.client.tui.showToast({ body }).catch(() => {});
  }

  print(text, stream = process.stdout) {
    if (this.#prints) (process.argv.includes("json") ? process.stderr : stream).write(`${text}\n`);
  }

  #log(level, text, extra) {
    const body = { service: "better-compact", level, message: `${TITLE}: ${text}`, extra };
    this.client.app.log({ body }).catch(() => {});
  }
}
