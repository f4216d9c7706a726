// A streamed request to Chat Completions, and plain words for each way in which it can fail.

import { route } from "../common.js";
import { noteAnswer } from "../status.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then retry.";
const BROKEN = "The connection to the server was lost. Check that it is running, then retry.";

function explain(status, { message = `status ${status}`, code } = {}) {
  if (code === "context_length_exceeded") {
    const cures = "Edit the message to shorten it, start a new chat, or give the server a larger --context.";
    return `The conversation does not fit the model's context (${message}). ${cures}`;
  }
  const known = {
    401: "The server refused the API key. Retry, and when the browser asks, give the key as the password.",
    413: "The conversation is larger than the server takes in one request. Start a new chat, or use fewer images.",
    429: "The server has too many requests waiting. Retry in a moment.",
    503: `The server cannot answer now: ${message}. Retry once it is back.`,
  };
  return known[status] ?? `${status < 500 ? "The server refused the request" : "The reply failed"}: ${message}.`;
}

const failWith = (message) => () => Promise.reject(new Error(message));

/** The chunks of a reply, as they arrive. */
export async function* chunks(body, signal) {
  const response = await fetch(route("v1/chat/completions"), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  }).catch(failWith(UNREACHABLE));
  if (!response.ok) throw new Error(explain(response.status, (await response.json().catch(() => null))?.error));
  noteAnswer();

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(failWith(BROKEN))).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(explain(500, chunk.error));
      yield chunk;
    }
  }
  throw new Error(BROKEN);
}
