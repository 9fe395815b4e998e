// One compaction. Claude Code runs its own, and so restores all that it does after one, but its request for a summary
// is answered here, with the record that Python wrote.

import { python, tell } from "./python.mjs";

const SUMMARY_MS = 180_000;
const MODEL_REQUEST = /\/v1\/messages(\?|$)/;
const RECORD = /^\[Archive record of the conversation so far/;
// The host cuts a skill that it restores far beyond this.
const SURELY_THE_SAME = 8_000;

// By agent: what its latest compaction left.
const latest = new Map();
// By the tag in their instructions: the records that wait for the host's request.
const waiting = new Map();
// Whether this process's requests reach our hook. An organization can prevent that, and Bedrock's are of another form.
let isHeard;
let count = 0;

export function forgetCompactions() {
  latest.clear();
}

export async function noteReply($, agentId) {
  // A record that the host never took must not stand in for some later summary.
  delete latest.get(agentId)?.record;
  // Stored for a process that compacts before its first request.
  isHeard ??= false;
  if ((await $.store.get("isHeard")) !== isHeard) await $.store.set("isHeard", isHeard);
}

async function summarize($, { system, prompt, max_tokens: maxTokens, effort }) {
  const request = { model: await $.session.model(), system, prompt, maxTokens, timeoutMs: SUMMARY_MS };
  const reply = await $.model
    .complete(effort === "inherit" ? request : { ...request, effort })
    .catch((error) => ({ error: error.message }));
  if (!reply.isAnswered) return { error: reply.error ?? reply.reason, status: reply.status };
  const { input_tokens, output_tokens } = reply.usage;
  const stop_reason = output_tokens < maxTokens ? "stop" : "max_tokens";
  return { text: reply.text, model: reply.model, input_tokens, output_tokens, stop_reason };
}

// Each result is there three times, and once is enough.
export function slim({ handle, role, text, toolUses, toolResults = [] }) {
  return {
    handle,
    role,
    text,
    toolUses: toolUses.map(({ tool_use_id, tool, input }) => ({ tool_use_id, tool, input })),
    toolResults: toolResults.map(({ tool_use_id, text, isError }) => ({ tool_use_id, text, isError })),
  };
}

async function planned($, fields, signal) {
  const answers = {};
  for (;;) {
    const { requests, atOnce, ...answer } = await python($, "compact", { ...fields, answers });
    if (!requests) return answer;
    const work = async () => {
      while (requests.length) {
        const request = requests.shift();
        answers[request.id] = await summarize($, request);
        signal.throwIfAborted();
      }
    };
    await Promise.all(Array.from({ length: atOnce }, work));
  }
}

async function throughTheHost(e, next, record, rows, alone) {
  const tag = `[better-compact ${++count}.${Math.random().toString(36).slice(2)}]`;
  // Reasoning shows as an empty reply. The host would keep that of the last one, which some models then refuse.
  const messages = e.messages.filter((row) => row.role === "user" || row.text || row.toolUses.length || rows.includes(row));
  waiting.set(tag, record);
  const native = await next({ ...e, messages, instructions: [e.instructions, tag].join(" ").trim() }).finally(() =>
    waiting.delete(tag),
  );
  if (!native.messages) return native;
  const [summary, ...kept] = native.messages;
  // Left as it is, the result keeps the ids of its messages. Any other is made of copies.
  const isTheSame = kept.length === rows.length && kept.every(({ handle }, at) => handle === rows[at].handle);
  if (isTheSame) return native;
  // Under /compact the copy of the summary would be stored with no chance to put the record back.
  return e.trigger === "manual" ? alone : { ...native, messages: [summary, ...rows] };
}

// Gives the host's result, and a line for the person.
export async function prune($, e, next, fields) {
  const isAlone = (isHeard ?? (await $.store.get("isHeard"))) === false;
  const answer = await planned($, { ...fields, isAlone }, next.signal);
  const { skip, record, text, tokensAfter } = answer;
  if (skip) return { result: { skip } };
  const byHandle = new Map(e.messages.map((message) => [message.handle, message]));
  const rows = answer.rows.map((row) => byHandle.get(row.handle) ?? row);
  const alone = { messages: [{ role: "user", text: record, toolUses: [] }, ...rows], tokensAfter };
  // The host finds some conversations too short to summarize.
  const failed = (error) => ($.ui.log(`the host's compaction failed: ${error.message}`, { to: "debug" }), alone);
  const result = isAlone ? alone : await throughTheHost(e, next, record, rows, alone).catch(failed);
  next.signal.throwIfAborted();
  if (result.skip) return { result };
  latest.set(e.agentId, { ...answer, record: result === alone ? undefined : record });
  return { result, text };
}

export async function nativeSummary($, e, next, fields) {
  latest.delete(e.agentId);
  const { transcriptPath } = await $.session.info();
  const { text } = await python($, "archive", fields).catch(() => ({
    text:
      "[Archive record, not a message from the user.] Better Compact could not run. What it archived earlier is " +
      "plain text under $BETTER_COMPACT_HOME, else ~/.better-compact, and `better-compact recall REF` prints a ref." +
      (transcriptPath ? ` All that the summary replaces is still in ${transcriptPath}, which you can grep.` : ""),
  }));
  const native = await next(e);
  if (native.messages) latest.set(e.agentId, { record: `${native.messages[0].text}\n\n${text}`, standing: [] });
  return native;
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

function withoutRepeat(text, standing, pointer) {
  const at = text.indexOf(standing.slice(0, SURELY_THE_SAME));
  if (at < 0) return text;
  let length = 0;
  while (length < standing.length && text[at + length] === standing[length]) length++;
  return text.slice(0, at) + pointer + text.slice(at + length);
}

export function registerCompaction(on) {
  // Every other request goes out as it is.
  on("http.fetch", { url: MODEL_REQUEST }, ($, e, next) => {
    if (next.origin.plugin !== "engine") return next(e);
    isHeard = true;
    const [, record] = [...waiting].find(([tag]) => e.init.body.includes(tag)) ?? [];
    return record ? { value: replyOf(JSON.parse(e.init.body), `<summary>${record}</summary>`) } : next(e);
  });

  // The host rewords a summary, so the record is put back word for word.
  on("session.append", { door: "compaction" }, ($, e, next) => {
    const left = latest.get(e.agentId);
    const isSummary = left?.record && e.message.content.some(({ text }) => text?.includes(left.record.slice(0, 200)));
    if (!isSummary) return next(e);
    const content = [{ type: "text", text: left.record }];
    delete left.record;
    return next({ ...e, message: { ...e.message, content } });
  });

  // A record that was handed back by itself is a prompt to the host.
  on("ui.render", { component: "UserMessage", props: { text: RECORD, isExpanded: false } }, ($, e, next) =>
    next({ ...e, props: { ...e.props, text: "Better Compact's record of the conversation (ctrl+o shows it)" } }),
  );

  on("session.append", { message: { name: ["invoked_skills", "nested_memory"] } }, ($, e, next) => {
    const { standing = [], pointer } = latest.get(e.agentId) ?? {};
    if (!standing.length) return next(e);
    const shorten = (text) => standing.reduce((rest, each) => withoutRepeat(rest, each, pointer), text);
    const content = e.message.content.map((block) => (block.text ? { ...block, text: shorten(block.text) } : block));
    return next({ ...e, message: { ...e.message, content } });
  });
}
