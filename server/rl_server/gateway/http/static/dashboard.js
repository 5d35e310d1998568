// Polls the server's status, renders the dashboard and handles its controls.
import { Charts } from "./charts.js";
import { clientRows, sampleClients, formatDropReasons } from "./clients.js";
import { byId, element, showText } from "./dom.js";
import { bytes, count, number } from "./format.js";
import { History } from "./history.js";
import { callApi, resetSpentBytes, waitForNextPoll } from "./link.js";

const charts = new Charts(byId("charts"));
const caps = [...byId("limits").querySelectorAll("input")];
let status, curves, noticeTimer;

const query = (more) => new URLSearchParams({ policy: curves.name, ...more });

async function refresh() {
  status = await callApi("status");
  sampleClients(status.clients);
  const names = Object.keys(status.policies);
  const chosen = new URLSearchParams(location.hash.slice(1)).get("policy");
  const name = names.includes(chosen) ? chosen : names[0];
  if (name !== curves?.name) curves = name === undefined ? undefined : new History(name);
  showFrame(names);
  if (!curves) return;
  const [shown, policy] = [curves, status.policies[name]];
  showPolicy(policy);
  await shown.update(policy);
  const whole = shown.series.update_bytes && { weights_bytes: shown.steps.map(() => policy.weights_bytes) };
  if (shown === curves) charts.show(shown.steps, { ...shown.series, ...whole });
}

function showFrame(names) {
  const tab = (name) =>
    element("a", { href: `#${new URLSearchParams({ policy: name })}`, ariaCurrent: name === curves.name }, name);
  byId("policies").replaceChildren(...names.map(tab));
  byId("empty").hidden = Boolean(curves);
  byId("policy").hidden = !curves;
  // Setting defaultValue does not overwrite what the admin is typing.
  for (const input of caps) {
    const bps = status.limits[`${input.name}_bps`];
    input.defaultValue = bps ? `${bps / 1000} kbit/s` : "";
  }
}

function showPolicy(policy) {
  showText("error", policy.error);
  showText("explanation", policy.explanation);
  const gathered = policy.batch_size - policy.steps_wanted;
  Object.assign(byId("batch"), { max: policy.batch_size, value: gathered });
  showText("batch-text", `${count(gathered)} of ${count(policy.batch_size)} steps for the next batch`);
  byId("batch").parentNode.hidden = byId("pause").hidden = policy.state.startsWith("finished");
  byId("pause").textContent = policy.paused ? "Resume training" : "Pause training";
  byId("download").href = `api/export?${query()}`;
  Object.assign(byId("download-best"), { href: `api/export?${query({ best: true })}`, hidden: !policy.best });
  byId("tiles").replaceChildren(...tiles(policy));
  const policyClients = status.clients.filter((client) => client.policy === curves.name);
  byId("clients").replaceChildren(...clientRows(policyClients, policy.version));
}

function tiles(policy) {
  const { best, update_bytes: update, weights_bytes: whole } = policy;
  const evaluated = `${count(policy.evaluation_episodes)} episodes`;
  const learners = status.learners.length > 1 ? `${status.learners.length} learners` : policy.device;
  const dropped = formatDropReasons(policy.steps_dropped);
  return [
    ["Return", number(policy.return_mean), `${count(policy.episodes)} episodes`],
    ["Evaluation", number(policy.evaluation_return_mean), best ? `best ${number(best.return_mean)}` : evaluated],
    ["Version", count(policy.version), `${number(policy.parameters)} parameters on ${learners}`],
    ["Steps trained", count(policy.steps_trained), `dropped: ${dropped || "none"}`],
    ["Update", bytes(update), update ? `${count(whole / update)}× less than ${bytes(whole)}` : `whole: ${bytes(whole)}`],
  ].map(([label, value, note]) =>
    element("div", { className: "card" }, element("dt", {}, label), element("dd", {}, value, element("small", {}, note))),
  );
}

async function runAction(control, work) {
  control.disabled = true;
  try {
    notify(await work());
    await refresh();
  } catch (error) {
    notify(`That failed: ${error.message}`);
  } finally {
    control.disabled = false;
  }
}

function notify(text) {
  showText("notice", text);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => showText("notice", ""), 10_000);
}

byId("pause").onclick = (event) =>
  runAction(event.target, async () => {
    const { paused } = await callApi(`training?${query()}`, "PATCH", { paused: !status.policies[curves.name].paused });
    return paused ? "Paused. Games play on." : "Resumed.";
  });

byId("checkpoint").onclick = (event) =>
  runAction(event.target, async () => `Saved version ${(await callApi(`checkpoint?${query()}`, "POST")).version}.`);

byId("limits").onsubmit = (event) => {
  event.preventDefault();
  runAction(event.target.querySelector("button"), async () => {
    await callApi("limits", "PATCH", Object.fromEntries(caps.map((input) => [input.name, input.value.trim() || null])));
    event.target.reset();
    return "The caps hold until the server stops.";
  });
};

async function poll() {
  try {
    await refresh();
    showText("offline", "");
  } catch (error) {
    showText("offline", `These figures are not current: ${error.message}. Trying again.`);
  }
}

addEventListener("hashchange", () => {
  showText("notice", "");
  poll();
});
await poll();
resetSpentBytes();
for (;;) {
  await waitForNextPoll();
  await poll();
}
