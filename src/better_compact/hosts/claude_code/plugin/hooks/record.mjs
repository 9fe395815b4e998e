// Keeps what a compaction left as Python wrote it, while the host stores and draws it.

import { noteLastRequest } from "./state.mjs";

const RECORD = /^\[Archive record of the conversation so far/;
// The host cuts a skill that it restores far beyond this.
const SURELY_THE_SAME = 8_000;
const ENOUGH_TO_KNOW = 200;

// By agent: what its latest compaction left.
export const latest = new Map();
// The messages in which we have repeated the person's words.
export const repeats = new Set();

export function holdsRecord(text, record) {
  return Boolean(text?.includes(record.slice(0, ENOUGH_TO_KNOW)));
}

function withoutRepeat(text, standing, pointer) {
  const at = text.indexOf(standing.slice(0, SURELY_THE_SAME));
  if (at < 0) return text;
  let length = 0;
  while (length < standing.length && text[at + length] === standing[length]) length++;
  return text.slice(0, at) + pointer + text.slice(at + length);
}

// A rewind or a resume may have taken the record away, and with it the texts that it holds.
export async function forgetRecordIfGone($) {
  const [text] = latest.get(undefined)?.standing ?? [];
  if (!text) return;
  const holdsIt = (row) => holdsRecord(row.text, text);
  const rows = await $.session.messages();
  if (!rows.some((row) => holdsIt(row) || row.toolResults?.some(holdsIt))) latest.delete(undefined);
}

export function registerRecord(on) {
  // The host rewords a summary, so the record is put back word for word.
  on("session.append", { door: "compaction" }, ($, e, next) => {
    const left = latest.get(e.agentId);
    const isSummary = left?.record && e.message.content.some(({ text }) => holdsRecord(text, left.record));
    if (!isSummary) return next(e);
    const content = [{ type: "text", text: left.record }];
    delete left.record;
    return next({ ...e, message: { ...e.message, content } });
  });

  on("session.append", { door: "response" }, ($, e, next) => {
    // A record that the host never took must not stand in for some later summary.
    delete latest.get(e.agentId)?.record;
    noteLastRequest(e);
    return next(e);
  });

  // What we hand back as a message is a prompt to the host, which would draw all of it.
  on("ui.render", { component: "UserMessage", props: { isExpanded: false } }, ($, e, next) => {
    const isRepeat = repeats.has(e.props.text) && e.props.text.includes("\n\n");
    const what = isRepeat ? "Your earlier messages" : RECORD.test(e.props.text) && "Better Compact's record";
    return next(what ? { ...e, props: { ...e.props, text: `${what} (ctrl+o to expand)` } } : e);
  });

  on("session.append", { message: { name: ["invoked_skills", "nested_memory"] } }, ($, e, next) => {
    const { standing = [], pointer } = latest.get(e.agentId) ?? {};
    if (!standing.length) return next(e);
    const shorten = (text) => standing.reduce((rest, each) => withoutRepeat(rest, each, pointer), text);
    const content = e.message.content.map((block) => (block.text ? { ...block, text: shorten(block.text) } : block));
    return next({ ...e, message: { ...e.message, content } });
  });
}
