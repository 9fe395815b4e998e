// Asks for a hand-over note in OpenCode 2 as a side question, which is never stored and whose calls are never run.
import { Handovers, declined, unlessAborted } from "./handover.mjs";
import { ungrouped } from "./v2-messages.mjs";

const lastReplyIn = (messages) => messages.findLast(({ role, type }) => (role ?? type) === "assistant")?.id;
const variantOf = (model) => model.variant ?? "default";

export class SideQuestions extends Handovers {
  #sessions;
  /** By session: the request that Python is preparing, and the one that is to be repeated. */
  #preparing = new Map();
  #repeating = new Map();

  constructor(sessions) {
    super();
    this.#sessions = sessions;
  }

  /** `prepare` may ask for a note, and leaves in `event` what is sent. */
  async during(event, prepare) {
    const { sessionID } = event;
    const request = copyOf(event);
    this.#preparing.set(sessionID, request);
    this.expect(sessionID);
    const result = await prepare().finally(() => this.#preparing.get(sessionID) === request && this.#preparing.delete(sessionID));
    this.remember(sessionID, lastReplyIn(event.messages), copyOf(event));
    return result;
  }

  /** `showProgress` is told whether a "run" or a "command" is waiting. */
  async repeat({ session, messages, prompt }, signal, showProgress) {
    const next = this.#preparing.get(session);
    const last =
      this.requestAfter(session, lastReplyIn(messages)) ??
      (next && { ...next, messages: ungrouped(messages.slice(0, -1), next.messages) });
    if (!last) return declined("the last request is not at hand, as after a restart of OpenCode");
    const { model = last.model } = await this.#sessions.get({ sessionID: session });
    if (variantOf(model) !== variantOf(last.model)) return declined("the model's variant has changed since the last request");
    this.#repeating.set(session, { ...last, prompt });
    const ask = (either) => unlessAborted(either, () => askAside(this.#sessions, session, prompt, either));
    return this.write(session, signal, () => showProgress(next ? "run" : "command"), ask);
  }

  /** Puts the last request before the question. False for a side question that is not ours. */
  fillIn(event) {
    const last = this.#repeating.get(event.sessionID);
    const question = event.messages.at(-1);
    if (!last || last.prompt !== question.content[0]?.text) return false;
    this.#repeating.delete(event.sessionID);
    const { system, tools, options, messages } = copyOf(last);
    Object.assign(event, { system, tools, options, messages: [...messages, question] });
    return true;
  }
}

/** The hooks that run after ours change a request in place. */
function copyOf({ model, system, tools, options, messages }) {
  const toolCopies = Object.fromEntries(Object.entries(tools).map(([name, tool]) => [name, { ...tool }]));
  return { model, system: [...system], tools: toolCopies, options: { ...options }, messages: [...messages] };
}

/** A plugin's calls take no signal. So `signal` breaks off the answer's stream, and keeps OpenCode from a retry. */
async function askAside(sessions, sessionID, prompt, signal) {
  const ours = new WeakSet();
  const hooks = await Promise.all([
    sessions.hook("http.request", async ({ kind, request, ...about }) => {
      if (kind !== "generate" || about.sessionID !== sessionID) return;
      if (!(await request.clone().text()).includes(JSON.stringify(prompt))) return;
      signal.throwIfAborted();
      ours.add(request);
      // Copilot bills each request that the person starts, and OpenCode takes a side question for one.
      request.headers.set("x-initiator", "agent");
    }),
    sessions.hook("http.response", (event) => {
      const { request, response } = event;
      if (!ours.has(request) || !response.body) return;
      event.response = new Response(response.body.pipeThrough(new TransformStream(), { signal }), response);
    }),
  ]);
  return sessions.generate({ sessionID, prompt }).finally(() => hooks.forEach((hook) => hook.dispose()));
}
