// Lends a session's model for summaries, each in a hidden child session that is deleted afterwards.
import { data } from "./opencode.mjs";

const TITLE = "Better Compact summary";
export const AGENT = "better-compact-summary";
export const DEFINITION = { mode: "subagent", hidden: true, prompt: `${TITLE}.`, permission: { "*": "deny" } };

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
  summarize(request, model, variant, signal) {
    const work = this.#ask(request, model, variant, signal).finally(() => this.#work.delete(work));
    this.#work.add(work);
    return work;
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

  async #ask(request, { providerID, modelID }, variant, signal) {
    const { session } = this.#client;
    const title = `${TITLE} (process ${process.pid})`;
    const { id } = await data(session.create({ body: { parentID: request.session, title } }));
    const path = { id };
    this.requests.set(id, { ...request, signal });
    try {
      signal.throwIfAborted();
      const parts = [{ type: "text", text: request.prompt }];
      const body = { agent: AGENT, model: { providerID, modelID }, variant, system: request.system, parts };
      const aborted = new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
      const reply = await Promise.race([data(session.prompt({ path, body })), aborted]);
      return answerIn(reply);
    } catch (error) {
      if (this.requests.get(id).overflowed) return { error: "The input is too long.", status: 413 };
      throw error;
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
  return {
    text: parts.map((part) => (part.type === "text" ? part.text : "")).join(""),
    stop_reason: finish,
    input_tokens: tokens.input + tokens.cache.read + tokens.cache.write,
    output_tokens: tokens.output + tokens.reasoning,
    cost: cost || undefined,
    model: modelID,
  };
}
