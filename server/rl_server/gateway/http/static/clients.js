// The table of clients. Rates are computed from samples of their counters over a sliding window.
import { element } from "./dom.js";
import { count, number, rate } from "./format.js";

const WINDOW_S = 30;
const REASONS = {
  stale: "too old",
  inbox_full: "sent past its grant",
  invalid: "impossible values",
  finished: "after the end",
  update_failed: "in failed updates",
  crash: "lost in a crash",
  outbox_full: "not wanted in time",
  no_policy: "before the first policy",
  unfinished: "in abandoned episodes",
};
let samples = [];

export function sampleClients(clients) {
  const at = performance.now() / 1000;
  samples = samples.filter((sample, index) => at - sample.at < WINDOW_S || index === samples.length - 1);
  samples.push({ at, clients: new Map(clients.map((client) => [client.id, client])) });
}

function perSecond(client, key) {
  // A reconnect resets the counters, so samples with a higher count are skipped.
  const isSameConnection = (sample) => sample.clients.get(client.id)?.bytes_received <= client.bytes_received;
  const [then, now] = [samples.find(isSameConnection), samples.at(-1)];
  return then === now ? null : Math.max(0, client[key] - then.clients.get(client.id)[key]) / (now.at - then.at);
}

export function formatDropReasons(counts) {
  const describe = ([reason, steps]) => `${count(steps)} ${Object.hasOwn(REASONS, reason) ? REASONS[reason] : reason}`;
  return Object.entries(counts).map(describe).join(", ");
}

function row(client, newest) {
  const cell = (text, warn = false) => element("td", { className: warn ? "warn" : "" }, text);
  const bits = (key) => rate(perSecond(client, key) == null ? null : 8 * perSecond(client, key));
  const behind = newest - (client.version ?? newest);
  const losses = { "Not uploaded": client.steps_skipped, "Dropped here": client.steps_dropped };
  const lost = Object.entries(losses).filter(([, counts]) => Object.keys(counts).length);
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, element("bdi", {}, client.name), element("small", {}, client.address)),
    cell(`${client.version ?? "–"}${behind > 2 ? ` (${behind} behind)` : ""}`, behind > 2),
    cell(number(perSecond(client, "steps_received")), perSecond(client, "steps_received") === 0),
    cell(bits("bytes_sent")),
    cell(bits("bytes_received")),
    cell(rate(client.link_bps) + (client.stream === "detour" ? ", too slow" : ""), client.stream === "detour"),
    cell(lost.map(([where, counts]) => `${where}: ${formatDropReasons(counts)}`).join("\n") || "none", "invalid" in client.steps_dropped),
  );
}

export function clientRows(clients, newest) {
  const sorted = clients.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const none = element("tr", {}, element("td", { colSpan: 7 }, "None is connected."));
  return clients.length ? sorted.map((client) => row(client, newest)) : [none];
}
