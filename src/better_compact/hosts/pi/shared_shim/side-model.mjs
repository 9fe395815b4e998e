// A summary request in the shape that both hosts' model libraries take, and their reply in Python's.

export function summaryCall(api, model, { prompt, max_tokens, effort }, signal) {
  const level = effort === "inherit" ? api.getThinkingLevel() : effort;
  return {
    messages: [{ role: "user", content: [{ type: "text", text: prompt }], timestamp: Date.now() }],
    options: {
      signal,
      maxTokens: Math.min(max_tokens, model.maxTokens || max_tokens),
      reasoning: model.reasoning && level !== "off" ? level : undefined,
      // The question is asked once, so a cache write would be paid for and never read.
      cacheRetention: "none",
    },
  };
}

export function summaryAnswer({ content, stopReason, errorMessage, errorStatus, usage, model }) {
  if (stopReason === "error" || stopReason === "aborted") {
    return { error: errorMessage || stopReason, status: errorStatus ?? Number(/^\d{3}\b/.exec(errorMessage)?.[0]) };
  }
  return {
    text: content.flatMap((block) => (block.type === "text" ? [block.text] : [])).join(""),
    stop_reason: stopReason,
    input_tokens: usage.input + usage.cacheRead + usage.cacheWrite,
    cached_tokens: usage.cacheRead,
    output_tokens: usage.output,
    cost: usage.cost?.total || undefined,
    model,
  };
}
