// Once any `context` hook exists, Oh My Pi stops placing Anthropic cache markers at the first message that it
// thinks has changed. All later history would then be billed in full on every request.

const MOST_MARKERS = 4;
const TAIL_MARKERS = 2;
const UNMARKABLE = new Set(["thinking", "redacted_thinking", "fallback", "tool_addition", "tool_removal"]);

const blocksOf = (content) => (typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []));
const markersIn = (blocks) => blocks.flatMap((block) => block.cache_control ?? []);

/** The payload with its message markers on the last messages that the next request will repeat. */
export function withMarkedTail(payload) {
  const head = markersIn([...(payload.tools ?? []), ...blocksOf(payload.system), payload]);
  const marker = markersIn(payload.messages.flatMap((message) => blocksOf(message.content))).at(-1) ?? head.at(-1);
  if (!marker) return payload;

  const messages = payload.messages.map(unmarked);
  let room = Math.min(TAIL_MARKERS, MOST_MARKERS - head.length);
  for (let at = stableLength(messages) - 1; at >= 0 && room > 0; at--) {
    const blocks = blocksOf(messages[at].content);
    const slot = blocks.findLastIndex((block) => !UNMARKABLE.has(block.type) && block.text !== "");
    if (slot < 0) continue;
    messages[at] = { ...messages[at], content: blocks.with(slot, { ...blocks[slot], cache_control: marker }) };
    room--;
  }
  return { ...payload, messages };
}

function unmarked(message) {
  if (!markersIn(blocksOf(message.content)).length) return message;
  return { ...message, content: message.content.map(({ cache_control, ...block }) => block) };
}

function stableLength(messages) {
  const passing = messages.findIndex((message) => message.clear_at === "next_user_message");
  if (passing >= 0) return passing;
  const isPadded = messages.at(-1)?.content === "Continue." && messages.at(-2)?.role === "assistant";
  return messages.length - (isPadded ? 1 : 0);
}
