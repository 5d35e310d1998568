// Polls the server's status, renders the dashboard and handles its controls.
import { applyCaps, showCaps } from "./caps.js";
import { Charts, chartsBySteps, playUnit, scoreChart } from "./charts.js";
import { clientRows, sampleClients, formatDropReasons } from "./clients.js";
import { byId, element, showText, update } from "./dom.js";
import { bytes, count, number, roughBytes, tenths, time } from "./format.js";
import { History } from "./history.js";
import { callApi, resetSpentBytes, silentSince, waitForNextPoll } from "./link.js";

const charts = new Charts(byId("charts"), chartsBySteps);
const score = new Charts(byId("score"), scoreChart);
const histories = new Map();
let viewer; // Its code is fetched when the first episode is asked for.
let status, shownName, pollFailure, noticeTimer;
let [lastAsked, lastAnswered] = [0, 0];

const query = (more) => new URLSearchParams({ policy: shownName, ...more });
const ofPolicy = (clients, name) => clients.filter((client) => client.policy === name);

async function refresh() {
  const asked = ++lastAsked;
  const answer = await callApi("status");
  if (asked < lastAnswered) return; // On a slow link, an action's refresh can overtake a poll.
  [status, lastAnswered, pollFailure] = [answer, asked, null];
  sampleClients(status.clients);
  showFreshness();
  await show();
}

// Shows the chosen policy from what is at hand, and then fetches what its curves lack.
async function show() {
  const names = Object.keys(status.policies);
  const chosen = new URLSearchParams(location.hash.slice(1)).get("policy");
  const name = names.includes(chosen) ? chosen : names[0];
  const hasSwitched = name !== shownName;
  shownName = name;
  if (hasSwitched) viewer?.closeEpisode();
  showFrame(names);
  if (name === undefined) return;
  const { run, rating } = status.policies[name];
  if (histories.get(name)?.run !== run) histories.set(name, new History(name, run));
  showPolicy(status.policies[name]);
  if (hasSwitched) showCurves();
  await histories.get(name).update(status.policies[name]);
  if (name === shownName) showCurves();
  if (rating != null) await (await import("./league.js")).showLeague(name, () => name === shownName);
}

function showCurves() {
  const { steps, series, lessons } = histories.get(shownName);
  const marks = (axis, scale = 1) => lessons.map((each) => [scale * each[axis], `L${each.lesson}`]);
  const whole = series.update_bytes && { weights_bytes: steps.map(() => status.policies[shownName].weights_bytes) };
  charts.show(steps, { ...series, ...whole }, marks("steps"));
  // A point from before the hours were counted has none.
  const timed = (column) => column.filter((_, at) => series.play_hours?.[at] != null);
  const columns = Object.entries(series.play_hours ? series : {}).map(([key, column]) => [key, timed(column)]);
  const [, perHour] = playUnit(series);
  const times = timed(series.play_hours ?? []).map((hours) => perHour * hours);
  score.show(times, Object.fromEntries(columns), marks("play_hours", perHour));
}

function showFrame(names) {
  const troubled = [...status.clients.filter((client) => client.trouble), ...status.lost_clients];
  const tab = (name) => {
    const hasTrouble = status.policies[name].error || ofPolicy(troubled, name).length;
    const href = `#${new URLSearchParams({ policy: name })}`;
    return element("a", { href, ariaCurrent: name === shownName, ...(hasTrouble && { title: "In trouble" }) }, name);
  };
  update(byId("policies"), names.map(tab));
  showText("server-error", status.error);
  byId("empty").hidden = names.length > 0;
  byId("policy").hidden = !names.length;
  showCaps(status.limits);
  const fork = ([name, origin]) =>
    element("div", { className: "controls" }, `${name}, from ${origin}`, element("button", { value: name }, "Delete"));
  update(byId("fork-list"), Object.entries(status.forks).map(fork));
  byId("forks").hidden = !byId("fork-list").firstChild;
}

function showPolicy(policy) {
  showText("error", policy.error);
  showText("explanation", policy.explanation);
  const gathered = policy.batch_size - policy.steps_wanted;
  Object.assign(byId("batch"), { max: policy.batch_size, value: gathered });
  showText("batch-text", `${count(gathered)} of ${count(policy.batch_size)} steps for the next batch`);
  showText("pause", policy.paused ? "Resume training" : "Pause training");
  byId("pause").hidden = policy.state.startsWith("finished");
  byId("batch").parentNode.hidden = byId("pause").hidden || policy.replaying;
  byId("download").href = `api/export?${query()}`;
  Object.assign(byId("download-best"), { href: `api/export?${query({ best: true })}`, hidden: !policy.best });
  update(byId("tiles"), tiles(policy));
  byId("league").hidden = policy.rating == null;
  byId("watch").hidden = !policy.steps_stored;
  const lost = ofPolicy(status.lost_clients, shownName);
  update(byId("clients"), clientRows(ofPolicy(status.clients, shownName), lost, policy));
  byId("forget").hidden = !lost.length;
}

const episodes = (total) => `${count(total)} ${total === 1 ? "episode" : "episodes"}`;

function describe(parameters) {
  const text = (value) => (value.min === undefined ? JSON.stringify(value) : `${value.min} to ${value.max}`);
  return Object.entries(parameters).map(([name, value]) => `${name} ${text(value)}`).join(", ").slice(0, 200);
}

function tiles(policy) {
  const { best, lesson, update_bytes: delta, weights_bytes: whole } = policy;
  const { observation_outliers: observed, reward_outliers: rewarded } = policy;
  const evaluated = best && best.rating == null
    ? `best ${number(best.return_mean)}, by version ${count(best.version)}`
    : episodes(policy.evaluation_episodes);
  const learners = status.learners.length > 1 ? `${status.learners.length} learners` : policy.device;
  const dropped = formatDropReasons(policy.steps_dropped);
  const saving = delta ? `${count(whole / delta)}× less than` : "whole:";
  const outliers = observed + rewarded;
  return [
    ["Return", number(policy.return_mean), episodes(policy.episodes)],
    ["Evaluation", number(policy.evaluation_return_mean), evaluated],
    ...(lesson ? [["Lesson", `${lesson.number} of ${lesson.lessons}`, describe(lesson.parameters)]] : []),
    ["Version", count(policy.version), `${count(policy.parameters)} parameters on ${learners}`],
    ["Steps trained", count(policy.steps_trained), `dropped: ${dropped || "none"}`],
    ["Reuse", `${tenths(policy.reuse ?? 0)}×`, `${count(policy.steps_stored)} steps in ${roughBytes(policy.stored_bytes)}`],
    ["Update", bytes(delta), `${saving} ${roughBytes(whole)}`],
    ["Outliers", count(outliers), `${count(observed)} in observations, ${count(rewarded)} in rewards`, outliers],
  ].map(([label, value, note, warns]) => {
    const figure = element("dd", { className: warns ? "warn" : "" }, value, element("small", {}, note));
    return element("div", { className: "card" }, element("dt", {}, label), figure);
  });
}

function showFreshness() {
  const problem = pollFailure ?? (silentSince() && `nothing has come from the server since ${time(silentSince())}`);
  showText("offline", problem && `These figures are not current: ${problem}. Trying again.`);
}

// A busy control is not `disabled`, because that would take the keyboard's focus from it.
async function runAction(control, work) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = true;
  try {
    notify(await work());
    await reportFailure(refresh);
  } catch (error) {
    notify(`That failed: ${error.message}`);
  } finally {
    control.ariaDisabled = null;
  }
}

function notify(text) {
  showText("notice", text);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => showText("notice", ""), 10_000);
}

async function reportFailure(work) {
  try {
    await work();
  } catch (error) {
    pollFailure = error.message;
    showFreshness();
  }
}

byId("pause").onclick = (event) =>
  runAction(event.target, async () => {
    const { paused } = await callApi(`training?${query()}`, "PATCH", { paused: !status.policies[shownName].paused });
    return paused ? "Paused. Games play on." : "Resumed.";
  });

byId("checkpoint").onclick = (event) =>
  runAction(event.target, async () => `Saved version ${(await callApi(`checkpoint?${query()}`, "POST")).version}.`);

byId("manage").onclick = (event) =>
  runAction(event.target, async () => {
    const done = (text) => runAction(event.target, () => text);
    await (await import("./manage.js")).openManager(shownName, status.policies[shownName], done);
  });

byId("fork-list").onclick = ({ target }) =>
  target.matches("button") && runAction(target, async () => (await import("./manage.js")).deleteFork(target.value));

byId("forget").onclick = (event) =>
  runAction(event.target, async () => {
    await callApi(`lost-clients?${query()}`, "DELETE");
    return "The lost clients are off the list.";
  });

for (const button of document.querySelectorAll("[data-which]")) {
  button.onclick = () =>
    runAction(button, async () => {
      viewer ??= await import("./episode.js");
      await viewer.openEpisode(shownName, button.dataset.which);
    });
}

byId("limits").onsubmit = (event) => {
  event.preventDefault();
  runAction(event.target.querySelector("button"), async () => {
    await applyCaps();
    return "The caps hold until the server stops.";
  });
};

addEventListener("hashchange", () => {
  showText("notice", "");
  if (status) reportFailure(show);
});
setInterval(showFreshness, 500);
await reportFailure(refresh);
resetSpentBytes();
for (;;) {
  await waitForNextPoll();
  await reportFailure(refresh);
}
