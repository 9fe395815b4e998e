// Puts the messages of a request beside the stored messages that they came from, and takes them out again.

/** One entry for each stored message, with what the request holds for it under `sent`. */
export function grouped(request, stored) {
  const byId = new Map(stored.map((message) => [message.id, message]));
  const groups = [];
  for (const message of request) {
    if (message.role === "tool" && groups.length) {
      groups.at(-1).sent.push(plain(message));
      continue;
    }
    // The request has its own copy of what is left out here.
    const { content, files, output, native, ...outline } = byId.get(message.id) ?? {};
    groups.push({ ...outline, sent: [plain(message)] });
  }
  return groups;
}

/** The request's messages again. Those that Python left alone are OpenCode's own objects. */
export function ungrouped(groups, request) {
  const byId = new Map(request.map((message) => [message.id, message]));
  return groups.flatMap(({ sent }) =>
    sent.map((message) => {
      if (originals.has(message)) return originals.get(message);
      // OpenCode reads a picture through methods, which a copy lacks.
      const own = (part) => (part.type === "media" ? byId.get(message.id).content[part.origin] : part);
      return { ...message, content: message.content.map(own) };
    }),
  );
}

/** Stored messages as Python takes them between requests: without diffs, and with the model that will read them. */
export function forModel(stored, sentTo) {
  const withoutDiffs = (part) => (part.state ? { ...part, state: { ...part.state, metadata: undefined } } : part);
  return stored.map((message) =>
    message.type === "assistant" ? { ...message, sentTo, content: message.content.map(withoutDiffs) } : message,
  );
}

const originals = new WeakMap();

function plain(message) {
  const content = message.content.map((part, origin) =>
    part.type === "media" ? { ...part, media: part.media.toJSON?.() ?? part.media, origin } : part,
  );
  const copy = { ...message, content };
  originals.set(copy, message);
  return copy;
}
