// Answers the request for a summary that the host's own compaction makes, so that no model is called.

const MODEL_REQUEST = /\/v1\/messages(\?|$)/;

// By the tag in their instructions: the records that wait for the host's request.
const waiting = new Map();
// Whether this process's requests reach our hook. Those to Bedrock and Vertex are of another form.
let isHeard;
let count = 0;

export async function noteReply($) {
  isHeard ??= false;
  // A later process may have to compact before its first request.
  if ((await $.store.get("isHeard")) !== isHeard) await $.store.set("isHeard", isHeard);
}

export async function canAnswerSummaryRequest($) {
  if (isHeard !== undefined) return isHeard;
  const switches = [await $.env.get("CLAUDE_CODE_USE_BEDROCK"), await $.env.get("CLAUDE_CODE_USE_VERTEX")];
  return !switches.some((value) => /^(1|true|yes|on)$/i.test(value ?? "")) && (await $.store.get("isHeard")) !== false;
}

// Runs the host's compaction with `record` as its summary.
export function compactWith(record, e, next) {
  const tag = `[better-compact ${++count}.${Math.random().toString(36).slice(2)}]`;
  waiting.set(tag, record);
  return next({ ...e, instructions: [e.instructions, tag].join(" ").trim() }).finally(() => waiting.delete(tag));
}

function replyOf(request, text) {
  const usage = { input_tokens: 0, output_tokens: 0 };
  const message = { id: "msg_better_compact", type: "message", role: "assistant", model: request.model, usage };
  const events = [
    { type: "message_start", message: { ...message, content: [], stop_reason: null } },
    { type: "content_block_start", index: 0, content_block: { type: "text", text: "" } },
    { type: "content_block_delta", index: 0, delta: { type: "text_delta", text } },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: "end_turn" }, usage },
    { type: "message_stop" },
  ];
  const [type, body] = request.stream
    ? ["text/event-stream", events.map((event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`).join("")]
    : ["application/json", JSON.stringify({ ...message, content: [{ type: "text", text }], stop_reason: "end_turn" })];
  return { status: 200, ok: true, headers: { "content-type": type }, text: body };
}

export function registerSummaryRequest(on) {
  // Every other request goes out as it is.
  on("http.fetch", { url: MODEL_REQUEST }, ($, e, next) => {
    if (next.origin.plugin !== "engine") return next(e);
    isHeard = true;
    const [, record] = [...waiting].find(([tag]) => e.init.body.includes(tag)) ?? [];
    return record ? { value: replyOf(JSON.parse(e.init.body), `<summary>${record}</summary>`) } : next(e);
  });
}
