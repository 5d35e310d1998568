// Plays a stored episode: its frames as the model got them, beside its actions, rewards and values.
import { Charts } from "./charts.js";
import { byId, element, showText, update } from "./dom.js";
import { count, number } from "./format.js";
import { Frames } from "./frames.js";
import { callApi } from "./link.js";

const DEFAULT_FPS = 15;
const STEP = { label: "step", format: count };
const LINES_PER_CHART = 3;
const slider = byId("episode-step");
const charts = new Charts(byId("episode-charts"), chartsOf);
let shown, isPlaying, turn;

// Elements of one field share a chart, a few at a time.
function chartsOf(series) {
  const byTitle = Map.groupBy(Object.keys(series), (name) => name.replace(/(\[\d+\])+$/, ""));
  return [...byTitle].flatMap(([title, names]) =>
    [...Map.groupBy(names, (_, at) => Math.floor(at / LINES_PER_CHART)).values()].map((some) => ({
      title,
      axis: STEP,
      lines: Object.fromEntries(some.map((name) => [name, name.slice(title.length) || "value"])),
    })),
  );
}

const seriesOf = (page) => ({ Reward: page.rewards, "Critic's value": page.values, ...page.actions, ...page.fields });

export function closeEpisode() {
  [shown, turn] = [undefined, undefined];
  setPlaying(false);
  byId("episode").hidden = true;
}

export async function openEpisode(policy, which) {
  closeEpisode();
  const own = (turn = Symbol());
  const episode = await callApi(`episode?${new URLSearchParams({ policy, which })}`);
  if (own !== turn) return;
  const query = (more) => new URLSearchParams({ policy, id: episode.id, ...more });
  const opened = { ...episode, query, frames: episode.images.map((name, image) => new Frames(name, image, query)) };
  await loadPage(opened, episode.first_step);
  if (own !== turn) return;
  shown = opened;
  const steps = `${count(episode.end_step - episode.first_step)} steps`;
  showText("episode-title", `Return ${number(episode.total)} in ${steps}${episode.is_whole ? "" : ", of part of an episode"}`);
  byId("episode-frames").replaceChildren(...shown.frames.map((each) => each.figure));
  Object.assign(slider, { min: episode.first_step, max: episode.end_step - 1, value: episode.first_step });
  byId("episode").hidden = false;
  run(shown.frames.length > 0);
}

async function loadPage(episode, step) {
  const start = step - ((step - episode.first_step) % episode.page_steps);
  if (episode.pageStart === start) return;
  episode.page = await callApi(`episode/steps?${episode.query({ start })}`);
  episode.pageStart = start;
}

// Shows the slider's step, and goes on from it if `plays`. A later call ends this one.
async function run(plays) {
  const [own, episode] = [(turn = Symbol()), shown];
  setPlaying(plays);
  showText("episode-error", "");
  try {
    for (let step = slider.valueAsNumber; own === turn; step++) {
      const frameTime = new Promise((resolve) => setTimeout(resolve, 1000 / (episode.fps ?? DEFAULT_FPS)));
      await loadPage(episode, step);
      const { steps } = episode.page;
      const at = steps.findLastIndex((each) => each <= step);
      const isLast = !plays || step >= episode.end_step - 1;
      const bitmaps = await Promise.all(episode.frames.map((each) => each.load(steps, Math.max(at, 0), isLast)));
      if (own !== turn) return;
      episode.frames.forEach((each, image) => each.draw(bitmaps[image]));
      showStep(episode, step, Math.max(at, 0));
      if (isLast) break;
      await frameTime;
    }
  } catch (error) {
    if (own === turn) showText("episode-error", `This episode cannot be shown: ${error.message}.`);
  }
  if (own === turn) setPlaying(false);
}

function showStep({ page }, step, at) {
  slider.value = step;
  if (charts.page !== page) charts.show(page.steps, seriesOf(page));
  charts.page = page;
  charts.point(page.steps[at]);
  const actions = Object.values(page.actions).map((column) => number(column[at]));
  const figures = {
    Step: count(page.steps[at]),
    Action: actions.join(", "),
    Reward: number(page.rewards[at]),
    "Critic's value": number(page.values[at]),
  };
  const figure = ([label, text]) => element("div", {}, element("dt", {}, label), element("dd", {}, text));
  update(byId("episode-figures"), Object.entries(figures).map(figure));
}

function setPlaying(plays) {
  isPlaying = plays;
  showText("episode-play", plays ? "Pause" : "Play");
}

byId("episode-play").onclick = () => {
  if (!isPlaying && slider.value === slider.max) slider.value = slider.min;
  run(!isPlaying);
};
// While the slider is dragged nothing is fetched, since each step would cost the server's upload.
slider.oninput = () => {
  turn = Symbol();
  setPlaying(false);
};
slider.onchange = () => run(false);
byId("episode-close").onclick = closeEpisode;
