// How the server is doing, and which model it has. It is asked twice a second while the page is in view.

import { byId, listed, number, route, setText } from "./common.js";

const POLL_MS = 500;

/** Emits "report" with each answer of /lanes, and "state" when the server comes or goes. */
export const server = Object.assign(new EventTarget(), { state: "Connecting", takesImages: false });

/** Tells of a request that the server took, and so of a key that is right. */
export const noteAnswer = () => server.dispatchEvent(new Event("answer"));

async function get(path) {
  const response = await fetch(route(path), { signal: AbortSignal.timeout(10_000) }).catch(() => null);
  return { status: response?.status, body: response?.ok && (await response.json().catch(() => null)) };
}

async function poll() {
  const { status, body: report } = await get("lanes");
  if (!report) return { 401: "Key refused", 503: "Stopping" }[status] ?? "Unreachable";
  if (server.state !== "Serving") {
    const { body: models } = await get("v1/models"); // a server that comes back may have another model
    if (!models) return "Unreachable";
    server.takesImages = models.data[0].modalities?.vision === true;
  }
  const drafts = report.drafters.length ? `drafts: ${report.drafters.join(", ")}` : "no drafts";
  setText(byId("model"), listed(report.name, report.device, `context ${number(report.context)}`, drafts));
  server.dispatchEvent(new CustomEvent("report", { detail: report }));
  return report.failure ? "Engine failed" : "Serving";
}

export async function watchServer() {
  for (;;) {
    const state = document.hidden ? server.state : await poll();
    if (state !== server.state) {
      server.state = byId("state").textContent = byId("state").dataset.state = state;
      server.dispatchEvent(new Event("state"));
    }
    // Each refusal of a key makes the browser ask for one, so the next try is left to the user.
    await new Promise((resolve) =>
      state === "Key refused"
        ? server.addEventListener("answer", resolve, { once: true })
        : setTimeout(resolve, POLL_MS),
    );
  }
}
