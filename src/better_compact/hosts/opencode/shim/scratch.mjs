// Lends a session's model in OpenCode 1, each time in a hidden child session that is deleted afterwards.
import { declined, unlessAborted } from "./handover.mjs";
import { data } from "./opencode.mjs";

const TITLE = "Better Compact summary";
export const AGENT = "better-compact-summary";
export const DEFINITION = { mode: "subagent", hidden: true, prompt: `${TITLE}.`, permission: { "*": "deny" } };

export const isForANote = ({ title, metadata }) => title.startsWith(TITLE) && Boolean(metadata?.handover);

export class Scratch {
  /** The request that each scratch session is answering. */
  requests = new Map();
  #client;
  #work = new Set();
  #swept;

  constructor(client) {
    this.#client = client;
  }

  /** `signal` aborts it. */
  summarize(request, { providerID, modelID }, variant, signal) {
    const parts = [{ type: "text", text: request.prompt }];
    const prompt = { agent: AGENT, model: { providerID, modelID }, variant, system: request.system, parts };
    return this.#lend(request, {}, prompt, signal);
  }

  /** Sends `request.messages` with the agent, the tools and the settings of the `parent` session's last request. */
  async repeat(request, parent, signal) {
    const isPrompt = ({ info, parts }) => info.role === "user" && !parts[0]?.metadata?.betterCompact;
    const { agent, model, system, tools, format } = request.messages.findLast(isPrompt).info;
    if (format?.type === "json_schema") return declined("the model has to answer in JSON");
    const { variant, ...ids } = model;
    const prompt = { agent, model: ids, variant, system, parts: [{ type: "text", text: TITLE }] };
    const settings = { permission: parent.permission, metadata: { handover: true } };
    return this.#lend({ ...request, tools }, settings, prompt, signal);
  }

  /** A scratch session gets one reply. OpenCode would go on to run its calls, to ask again, or to compact it. */
  stop(id) {
    this.requests.get(id).stop();
    // A hook that threw would show the person an error. The abort ends OpenCode's wait for this one.
    return new Promise(() => {});
  }

  /** Resolves when every scratch session is gone. */
  settled() {
    return Promise.allSettled([...this.#work, this.#swept]);
  }

  /** Once, delete what a killed process left. `choose` gives the ids of those among the sessions. */
  sweep(choose) {
    this.#swept ??= (async () => {
      const found = await data(this.#client.session.list({ query: { search: TITLE } }));
      for (const id of found.length ? await choose(found) : []) await this.#client.session.delete({ path: { id } });
    })().catch(() => {});
  }

  #lend(...given) {
    const work = this.#ask(...given).finally(() => this.#work.delete(work));
    this.#work.add(work);
    return work;
  }

  async #ask(request, settings, prompt, signal) {
    const { session } = this.#client;
    const title = `${TITLE} (process ${process.pid})`;
    const { id } = await data(session.create({ body: { ...settings, parentID: request.session, title } }));
    const path = { id };
    const stopped = new Promise((stop) => this.requests.set(id, { ...request, signal, stop }));
    try {
      await unlessAborted(signal, () => Promise.race([data(session.prompt({ path, body: prompt })), stopped]));
      const reply = (await data(session.messages({ path }))).find(({ info }) => info.role === "assistant");
      return this.requests.get(id).hasCalled ? { stop_reason: "tool-calls" } : answerIn(reply);
    } finally {
      await session.abort({ path }).catch(() => {});
      await session.delete({ path }).catch(() => {});
      this.requests.delete(id);
    }
  }
}

function answerIn({ info: { error, finish, tokens, cost, modelID }, parts }) {
  if (error) {
    const { message, statusCode, responseHeaders } = error.data ?? {};
    return { error: message ?? error.name, status: statusCode, retry_after: Number(responseHeaders?.["retry-after"]) };
  }
  // OpenCode keeps no error for an overflow, which it means to mend by compacting.
  if (!finish) return { error: "The input is too long.", status: 413 };
  return {
    text: parts.map((part) => (part.type === "text" ? part.text : "")).join(""),
    stop_reason: finish,
    input_tokens: tokens.input + tokens.cache.read + tokens.cache.write,
    cached_tokens: tokens.cache.read,
    output_tokens: tokens.output + tokens.reasoning,
    cost: cost || undefined,
    model: modelID,
  };
}
