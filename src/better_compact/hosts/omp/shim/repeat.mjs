// Asks for the hand-over note as Oh My Pi's own /btw asks, which masks secrets and never runs a call.

const POLL = 100;

export class Repeater {
  #request = null;

  async send(session, request, signal) {
    // A hook is given no signal for the run that it holds up.
    const run = new AbortController();
    const watch = setInterval(() => session.agent.isAborting && run.abort(), POLL);
    const either = AbortSignal.any([signal, run.signal]);
    this.#request = request;
    try {
      return (await session.runEphemeralTurn({ promptText: request.prompt, signal: either })).assistantMessage;
    } catch (error) {
      return { stopReason: either.aborted ? "aborted" : "error", errorMessage: error.message };
    } finally {
      clearInterval(watch);
      this.#request = null;
    }
  }

  /** What to send in place of these messages, if they are those of our own request. */
  messagesFor(messages) {
    const request = this.#request;
    if (!request || messages.at(-1)?.content?.[0]?.text !== request.prompt) return null;
    request.isBuilt = true;
    // The last message tells Copilot who started a request, and it bills those of the person.
    return request.messages.with(-1, { ...request.messages.at(-1), attribution: "agent" });
  }

  get isSending() {
    return Boolean(this.#request?.isBuilt);
  }
}
