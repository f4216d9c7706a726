// Has the model answer a turn, and runs an answer again to check that drafts and the cache did not change it.

import { chunks } from "./api.js";
import { isBlank } from "./conversation.js";

/** Adds a message below a parent's id, and has it answered. */
export function ask(conversation, parent, { text, images }) {
  return answer(conversation, conversation.add(parent, { role: "user", text, images }).id);
}

/** Writes a new reply below a parent's id. Whatever came before a stop or a failure is kept. */
export async function answer(conversation, parent) {
  const { settings } = conversation.header;
  const blank = { text: "", reasoning: "", end: null, error: "", figures: null, check: null };
  const turn = conversation.add(parent, { role: "assistant", settings, ...blank });
  const ending = await run(conversation, turn, {}, (written) => conversation.edit(turn, written));
  conversation.edit(turn, ending);
  conversation.setRunning(null);
}

/** Repeats a reply's request with its seed, a token a round and with no cache. It stops at the first difference. */
export async function check(conversation, turn) {
  const whole = turn.reasoning.length + turn.text.length;
  let again = { text: "", reasoning: "" };
  const agrees = () => turn.reasoning.startsWith(again.reasoning) && turn.text.startsWith(again.text);

  const plainly = { seed: turn.figures.seed, draft: false, cache: false };
  const { end, error, figures } = await run(conversation, turn, plainly, (written) => {
    again = written;
    if (!agrees()) conversation.running.stop();
    conversation.setRunning({
      ...conversation.running,
      progress: (again.reasoning.length + again.text.length) / whole,
    });
  });

  if (end === "failed") {
    conversation.edit(turn, { check: { verdict: "failed", error } });
  } else if (figures || !agrees()) {
    const same =
      again.text === turn.text && again.reasoning === turn.reasoning && figures?.tokens === turn.figures.tokens;
    conversation.edit(turn, { check: same ? { verdict: "identical", figures } : { verdict: "different" } });
  }
  conversation.setRunning(null);
}

/** Streams the reply to the turns before this one, and returns how it ended. `onText` hears all the text so far. */
async function run(conversation, turn, controls, onText) {
  const { system, ...sampling } = turn.settings;
  const shown = conversation.pathTo(turn.parent).filter((earlier) => !isBlank(earlier));
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...shown.map(message)];

  const aborter = new AbortController();
  conversation.setRunning({ turn, stop: () => aborter.abort(), progress: 0 });
  const start = performance.now();
  const seen = {};
  let [text, reasoning] = ["", ""];
  try {
    for await (const chunk of chunks({ messages, ...sampling, ...controls }, aborter.signal)) {
      const { delta, finish_reason: reason } = chunk.choices[0] ?? {};
      seen.seconds = (performance.now() - start) / 1000;
      seen.reason ??= reason;
      seen.report ??= chunk.lanewise;
      seen.usage ??= chunk.usage;
      if (!delta?.content && !delta?.reasoning_content) continue;
      seen.first ??= seen.seconds;
      text += delta.content ?? "";
      reasoning += delta.reasoning_content ?? "";
      onText({ text, reasoning });
    }
    return { end: seen.reason === "length" ? "length" : "finished", figures: figuresOf(seen) };
  } catch (error) {
    return aborter.signal.aborted ? { end: "stopped" } : { end: "failed", error: error.message };
  }
}

function message({ role, text, images, reasoning }) {
  if (role === "assistant") return { role, content: text, ...(reasoning && { reasoning_content: reasoning }) };
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: images.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text };
}

function figuresOf({ seconds, first = seconds, report: { seed, drafted, accepted }, usage }) {
  const { completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details } = usage;
  return { tokens, prompt, cached: details.cached_tokens, drafted, accepted, seed, first, seconds };
}
