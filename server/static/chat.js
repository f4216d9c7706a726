// A conversation over Chat Completions. It lives in this tab alone.

import { byId, count, element, number, route } from "./common.js";

const [turns, message, send, stop] = ["turns", "message", "send", "stop"].map(byId);
let messages = [];
let running = null; // the AbortController of the reply in flight

/** One reply on the page, as its chunks come. */
class Reply {
  content = "";
  #thoughts = element("p", "");
  #reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts);
  #content = element("div", "content");
  #first;
  #last;
  #finish;
  #drafts;
  #usage;
  node = element("article", "assistant", this.#reasoning, this.#content);

  constructor() {
    this.#reasoning.hidden = this.#reasoning.open = true;
    this.node.setAttribute("aria-busy", "true");
  }

  add(chunk) {
    const [choice] = chunk.choices;
    const { content, reasoning_content: thought } = choice?.delta ?? {};
    if (content || thought) {
      this.#last = performance.now();
      this.#first ??= this.#last;
    }
    if (thought) {
      this.#reasoning.hidden = false;
      this.#thoughts.append(thought);
    }
    if (content) {
      if (!this.content) this.#reasoning.open = false;
      this.content += content;
      this.#content.replaceChildren(...blocks(this.content));
    }
    this.#finish ??= choice?.finish_reason;
    this.#drafts ??= chunk.lanewise;
    this.#usage ??= chunk.usage;
  }

  end(error) {
    const failed = error && error.name !== "AbortError";
    const line = element("p", failed ? "error" : "note", failed ? error.message : error ? "Stopped" : this.#figures());
    if (failed) line.setAttribute("role", "alert");
    this.node.append(line);
    this.node.setAttribute("aria-busy", "false");
  }

  #figures() {
    const { completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details } = this.#usage;
    const { drafted, accepted } = this.#drafts;
    const seconds = (this.#last - this.#first) / 1000;
    const figures = [
      count(tokens, "token"),
      seconds > 0 && `${number((tokens - 1) / seconds)} tok/s`,
      `${number(details.cached_tokens)} of ${number(prompt)} prompt tokens cached`,
      drafted && `${number(accepted)} of ${count(drafted, "draft")} accepted`,
      this.#finish === "length" && "cut off at the limit",
    ];
    return figures.filter(Boolean).join(" · ");
  }
}

/** Text, with what stands between code fences set apart. */
function blocks(text) {
  return text.split(/\n*^```.*\n*/m).map((part, index) => (index % 2 ? element("pre", "", part) : part));
}

/** The chunks of the reply to these messages, in the batches in which they arrive. */
async function* chunks(messages, signal) {
  const response = await fetch(route("v1/chat/completions"), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } }),
    signal,
  }).catch((error) => {
    throw signal.aborted ? error : new Error("The server cannot be reached.");
  });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
    if (lines.includes("data: [DONE]")) return;
  }
  throw new Error("The connection closed before the reply ended.");
}

/** Keeps the end of the conversation in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  try {
    change();
  } finally {
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }
}

function setRunning(controller) {
  if ([send, stop].includes(document.activeElement)) message.focus();
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
}

async function ask(content) {
  const [conversation, question, reply] = [messages, { role: "user", content }, new Reply()];
  turns.append(element("p", "user", content), reply.node);
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());
  let failure;
  try {
    for await (const batch of chunks([...conversation, question], running.signal)) {
      following(() => {
        for (const chunk of batch) {
          if (chunk.error) throw new Error(chunk.error.message);
          reply.add(chunk);
        }
      });
    }
  } catch (error) {
    failure = error;
  }
  following(() => reply.end(failure));
  // A question that got no answer is forgotten, or one that is too long would fail every later turn too.
  if (reply.content) conversation.push(question, { role: "assistant", content: reply.content });
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !message.value.trim()) return;
  ask(message.value);
  message.value = "";
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
});

stop.addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren();
  message.focus();
});
