// The status line in the terminal UI of either version.
import { createElement, insert, setProp } from "@opentui/solid";
import { createEffect, createSignal, onCleanup } from "solid-js";

/**
 * `latestReply()` gives `{ isComplete, glance }`, or nothing before the first reply.
 * It runs in an effect, so each reply draws the line again.
 */
export function statusLine(color, latestReply) {
  const [line, setLine] = createSignal("");
  createEffect(() => {
    const reply = latestReply();
    if (!reply) return setLine("");
    if (!reply.isComplete) return;
    let timer;
    let isCurrent = true;
    async function draw() {
      const { status, redraw } = await reply.glance().catch(() => ({}));
      if (!isCurrent) return;
      setLine(status ?? "");
      // A cut can come after the cache has expired.
      timer = setTimeout(draw, (redraw ?? 60) * 1000).unref();
    }
    draw();
    onCleanup(() => ((isCurrent = false), clearTimeout(timer)));
  });
  const text = createElement("text");
  setProp(text, "fg", color);
  setProp(text, "marginLeft", 2);
  createEffect(() => setProp(text, "visible", Boolean(line())));
  insert(text, line);
  return text;
}
