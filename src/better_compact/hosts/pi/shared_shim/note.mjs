// Repeats a session's last request, with the question for a hand-over note.
import { matchesKey } from "@earendil-works/pi-tui";
import { summaryAnswer } from "./side-model.mjs";

const WIDGET = "better-compact-note";
const CANCELLED = { error: "it was cancelled" };

export class LastRequest {
  #payload = null;
  #isNext = false;

  get isKnown() {
    return this.#payload !== null;
  }

  /** Anthropic's fast mode, or OpenAI's service tier. */
  get speed() {
    return [this.#payload?.speed, this.#payload?.service_tier].find((each) => typeof each === "string");
  }

  /** The agent's request goes out next. Later payloads may be refreshes of the cache. */
  expect() {
    this.#isNext = true;
  }

  saw(payload) {
    if (this.#isNext) this.#payload = payload;
    this.#isNext = false;
  }

  forget() {
    this.#payload = null;
  }

  /**
   * The host and other extensions change a request after us, so what really went out takes the place of `rebuilt`,
   * which lends only its question. After a restart there is none, and `rebuilt` goes out.
   */
  withQuestionOf(rebuilt) {
    const last = this.#payload;
    const key = ["messages", "input"].find((name) => Array.isArray(last?.[name]) && Array.isArray(rebuilt[name]));
    // Oh My Pi has no event for a change of model.
    if (!key || last.model !== rebuilt.model) return rebuilt;
    const question = rebuilt[key].findLast((message) => message.role === "user");
    // The last request may have used up the cache markers.
    const unmarked = ({ cache_control, ...block }) => [block];
    const { content } = question;
    const asked = Array.isArray(content) ? { ...question, content: unmarked(content.findLast((b) => b.text)) } : question;
    // A system message at the end must be followed by the reply.
    const end = last[key].findLastIndex((message) => message.role !== "system") + 1;
    return { ...last, [key]: last[key].toSpliced(end, 0, asked) };
  }
}

/** `send(signal)` gives the model's reply. The person sees `progress` meanwhile, and Escape ends the wait. */
export async function writeNote(ctx, progress, signal, send) {
  const escape = new AbortController();
  const { ui, hasUI } = ctx;
  const stopListening = hasUI && ui.onTerminalInput((keys) => void (matchesKey(keys, "escape") && escape.abort()));
  if (hasUI) ui.setWidget(WIDGET, [`${progress}. Escape cancels it.`]);
  else if (process.stderr.isTTY) process.stderr.write(`${progress}.\n`);
  try {
    const reply = await send(AbortSignal.any([signal, escape.signal]));
    return reply.stopReason === "aborted" ? CANCELLED : summaryAnswer(reply);
  } finally {
    if (hasUI) ui.setWidget(WIDGET, undefined);
    if (stopListening) stopListening();
  }
}
