// The table of clients. Rates are computed from samples of their counters over a sliding window.
import { element } from "./dom.js";
import { count, rate, tenths, time } from "./format.js";

const WINDOW_S = 30;
const POOR_QUALITY = 30;
const COLUMNS = [...document.querySelectorAll("thead th")].slice(2).map((heading) => heading.textContent);
const REASONS = {
  stale: "too old",
  inbox_full: "sent past its grant",
  invalid: "impossible values",
  finished: "after the end",
  cleared: "deleted with the stored play",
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

const nameCell = (client) =>
  element("th", { scope: "row" }, element("bdi", {}, client.name), element("small", {}, client.address));

// A narrow screen has no table header, so each figure also carries its column's name.
function figureCell(text, column, warns = false) {
  const cell = element("td", { className: warns ? "warn" : "" }, text);
  cell.dataset.label = COLUMNS[column];
  return cell;
}

function row(client, policy) {
  const bits = (key) => rate(perSecond(client, key) == null ? null : 8 * perSecond(client, key));
  const behind = policy.version - (client.version ?? policy.version);
  const steps = perSecond(client, "steps_received");
  const lacksSteps = ["steps", "link"].includes(policy.limited_by);
  const losses = { "Not uploaded": client.steps_skipped, "Dropped here": client.steps_dropped };
  const lost = Object.entries(losses).filter(([, counts]) => Object.keys(counts).length);
  const figures = [
    [`${client.version ?? "–"}${behind > 2 ? ` (${behind} behind)` : ""}`],
    [steps == null ? "–" : tenths(steps), steps === 0 && lacksSteps],
    [bits("bytes_sent")],
    [bits("bytes_received")],
    [rate(client.link_bps)],
    [client.frame_quality < 100 ? `quality ${client.frame_quality}` : "exact", client.frame_quality < POOR_QUALITY],
    [
      lost.map(([where, counts]) => `${where}: ${formatDropReasons(counts)}`).join("\n") || "none",
      "invalid" in client.steps_dropped,
    ],
  ];
  const state = element("td", { className: client.trouble ? "warn" : "" }, client.trouble?.explanation ?? "Connected");
  return element("tr", {}, nameCell(client), state, ...figures.map(([text, warns], at) => figureCell(text, at, warns)));
}

function lostRow(client) {
  const text = `Lost since ${time(1000 * client.lost_at)}. ${client.explanation}`;
  return element("tr", {}, nameCell(client), element("td", { className: "warn", colSpan: COLUMNS.length + 1 }, text));
}

// Those in trouble come first, then the lost, so that a long list still begins with what needs attention.
export function clientRows(clients, lost, policy) {
  const sorted = clients.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const rows = (troubled) => sorted.filter((each) => Boolean(each.trouble) === troubled).map((each) => row(each, policy));
  const none = element("tr", {}, element("td", { colSpan: COLUMNS.length + 2 }, "None is connected."));
  return [...rows(true), ...lost.toReversed().map(lostRow), ...(clients.length ? rows(false) : [none])];
}
