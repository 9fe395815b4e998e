// After a change of model, OpenCode 2 would summarize a history that does not fit before we have seen the request.
// A plugin cannot turn that off, so the model is said to have no limit until the request is in our hands.

const LONGEST = 60_000;

export class Limits {
  #models;
  #lifted = new Map();

  constructor(models) {
    this.#models = models;
  }

  async lift(session, { provider, id, limit }) {
    if (!limit || this.#lifted.has(session)) return;
    const unlimited = (model) => void (model.limit = { ...model.limit, context: 0, input: undefined });
    const change = this.#models.transform((models) => models.update(provider, id, unlimited));
    // OpenCode may refuse the prompt, and then no request follows.
    const timer = setTimeout(() => this.restore(session), LONGEST).unref();
    this.#lifted.set(session, { provider, id, limit, change, timer });
    await change;
  }

  async restore(session) {
    const lifted = this.#lifted.get(session);
    clearTimeout(lifted?.timer);
    await lifted?.change.then((change) => change.dispose()).catch(() => {});
    this.#lifted.delete(session);
  }

  /** Other sessions go on meanwhile. */
  real(provider, id) {
    return [...this.#lifted.values()].find((each) => each.provider === provider && each.id === id)?.limit;
  }
}
