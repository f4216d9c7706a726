// The round loop, live. The server gives totals, and rates are their differences.

import { byId, count, element, listed, number, percent, shape } from "../common.js";
import { server } from "../status.js";

const RATE_SECONDS = 2;
const HISTORY_SECONDS = 60;

let samples = []; // the totals of the last minute, each with its time and the speed up to it

/** Notes these totals, and returns how much each has grown lately. */
function growth(at, totals) {
  if (totals.rounds < samples.at(-1)?.rounds || at < samples.at(-1)?.at - HISTORY_SECONDS) samples = []; // a new server
  samples = samples.filter((sample) => sample.at < at && sample.at >= at - HISTORY_SECONDS);
  const now = { at, ...totals };
  const then = samples.findLast((sample) => sample.at <= at - RATE_SECONDS) ?? samples[0] ?? now;
  const grown = Object.fromEntries(Object.keys(now).map((key) => [key, now[key] - then[key]]));
  samples.push({ ...now, speed: grown.at ? grown.reply_tokens / grown.at : 0 });
  return grown;
}

function showFigures({ at, totals }) {
  const { rounds, rows } = growth(at, totals);
  const { speed } = samples.at(-1);
  byId("speed").textContent = number(speed, speed < 10 ? 1 : 0);
  byId("rows").textContent = rounds ? number(rows / rounds, 1) : "–";
  const drafted = totals.drafted - samples[0].drafted; // drafts come in bursts, so this is over the whole minute
  byId("acceptance").textContent = drafted ? percent(totals.accepted - samples[0].accepted, drafted) : "–";

  const top = Math.max(1, ...samples.map((sample) => sample.speed));
  const points = samples.map((sample) => [
    100 - (100 * (at - sample.at)) / HISTORY_SECONDS,
    100 - (100 * sample.speed) / top,
  ]);
  const [area, line] = byId("history").children;
  line.setAttribute("d", `M${points.join("L")}`);
  area.setAttribute("d", `M${points.join("L")}V100H${points[0][0]}Z`);
}

function showStreams({ lanes, streams, waiting, parallel }) {
  byId("occupancy").textContent = `${streams} of ${parallel}${waiting ? `, ${number(waiting)} waiting` : ""}`;
  const longest = Math.max(...lanes.map((lane) => Math.max(lane.length, lane.prompt_tokens)));
  const scale = 2 ** Math.ceil(Math.log2(longest)); // so that bars grow, rather than all but one shrinking
  byId("streams").replaceChildren(...lanes.map((lane) => streamRow(lane, scale)));
}

function streamRow({ stream_id: id, prompt_tokens: prompt, cached_tokens: cached, length }, scale) {
  const read = Math.min(length, prompt);
  const parts = { cached, prompt: read - cached, unread: prompt - read, reply: length - read };
  const bar = element("div", "bar");
  for (const [kind, tokens] of Object.entries(parts)) {
    bar.appendChild(element("span", kind)).style.width = `${(100 * tokens) / scale}%`;
  }
  const progress =
    read < prompt ? `reading, ${percent(read, prompt)}` : `${number(prompt)} + ${count(parts.reply, "token")}`;
  return element("li", "", element("span", "", `#${id}`), bar, element("span", "", progress));
}

function showCache({ cache, cache_tokens: capacity, totals }) {
  byId("cache-use").textContent = `${number(cache.tokens)} of ${number(capacity)} tokens`;
  byId("cache-bar").style.width = `${(100 * cache.tokens) / capacity}%`;
  const notes = [
    `${count(cache.prefixes, "prefix", "prefixes")} kept`,
    totals.prompt_tokens && `${percent(totals.cached_tokens, totals.prompt_tokens)} of prompt tokens reused`,
    cache.disk_bytes && `${number(cache.disk_bytes / 2 ** 30, 2)} GiB on disk`,
  ];
  byId("cache-notes").textContent = listed(...notes);
}

/** The least of 1, 2, 5, 10, 20 and so on that reaches a value. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

/** The curves of the fewest streams, the most, and a count between. Rows are on a logarithmic axis. */
function showCosts({ costs }) {
  const chart = byId("costs");
  chart.toggleAttribute("hidden", !costs.length);
  byId("no-costs").hidden = costs.length > 0;
  const curves = [...new Set([costs[0], costs[costs.length >> 1], costs.at(-1)])].filter(Boolean);
  const legend = curves.map(({ streams }, index) => element("li", `series-${index}`, count(streams, "stream")));
  byId("cost-legend").replaceChildren(...legend);
  const { width, height } = chart.getBoundingClientRect();
  if (!width) return; // there are no curves, or the lanes are closed

  const [left, right, top, bottom] = [32, width - 8, 6, height - 20];
  const widest = Math.max(2, ...curves.flatMap((curve) => curve.rows));
  const dearest = Math.max(...curves.flatMap((curve) => curve.ms));
  const step = roundUp(dearest / 4);
  const steps = Math.ceil(dearest / step);
  const x = (rows) => left + ((right - left) * Math.log(rows)) / Math.log(widest);
  const y = (ms) => bottom - ((bottom - top) * ms) / (steps * step);

  const marks = [];
  for (let index = 0; index <= steps; index++) {
    const ms = index * step;
    marks.push(shape("path", { class: "grid", d: `M${left},${y(ms)}H${right}` }));
    marks.push(shape("text", { x: left - 8, y: y(ms) + 4, "text-anchor": "end" }, number(ms, 2)));
  }
  for (let rows = 1; rows <= widest; rows *= 2) {
    marks.push(shape("text", { x: x(rows), y: height - 3, "text-anchor": "middle" }, rows));
  }
  const lines = curves.map(({ rows, ms }, index) => {
    const points = rows.map((count, point) => [x(count), y(ms[point])]);
    return shape("path", { class: `line series-${index}`, d: `M${points.join("L")}` });
  });
  chart.replaceChildren(...marks, ...lines);
}

server.addEventListener("state", () => byId("lanes").classList.toggle("stale", server.state !== "Serving"));
server.addEventListener("report", ({ detail: report }) => {
  for (const show of [showFigures, showStreams, showCache, showCosts]) show(report);
});
