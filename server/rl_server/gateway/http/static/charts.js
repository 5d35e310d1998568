// Draws a policy's training curves with uPlot.
import { element } from "./dom.js";
import { bytes, count, number, roughBytes, tick } from "./format.js";

const COLOURS = ["#2f7de1", "#e8833a", "#8a8f98"];
const HEIGHT = 150;
const DECADES = Array.from({ length: 10 }, (_, power) => 10 ** power);
const decades = { splits: (_chart, _axis, low, high) => DECADES.filter((each) => low <= each && each <= high) };
const labelsWidth = (_chart, labels) => 12 + 7.5 * Math.max(5, ...(labels ?? []).map((each) => each.length));
const RETURN = { title: "Return", lines: { return_mean: "training", evaluation_return_mean: "evaluation" } };
const RATING = { title: "Rating in self-play", lines: { rating: "newest version" } };
const STEPS = { label: "steps", format: count };
const LEARNER = [
  { title: "Bytes per update", lines: { update_bytes: "delta", weights_bytes: "whole" }, isSize: true },
  { title: "KL", lines: { "last_update/update_kl": "update", "last_update/replica_kl": "replica" } },
  { title: "Entropy", lines: { "last_update/entropy": "entropy" } },
  { title: "Policy loss", lines: { "last_update/policy_loss": "loss" } },
  { title: "Value loss", lines: { "last_update/vf_loss": "loss" } },
  { title: "Explained variance", lines: { "last_update/explained_variance": "critic" } },
  { title: "Clip fraction", lines: { "last_update/clip_fraction": "clipped" } },
  { title: "Gradient norm", lines: { "last_update/grad_norm": "actor", "last_update/value_grad_norm": "critic" } },
  { title: "Imitation loss", lines: { "last_update/imitation_loss": "loss" } },
  { title: "Lag, in versions", lines: { lag_mean: "mean" } },
  { title: "Replayed steps per step played", lines: { reuse: "reuse" } },
  { title: "Outliers so far", lines: { observation_outliers: "observations", reward_outliers: "rewards" } },
];

// The unit of the time of play, and how many of it make an hour.
export const playUnit = (series) => (series.play_hours?.at(-1) >= 2 ? ["hours", 1] : ["minutes", 60]);

export function scoreChart(series) {
  const [label] = playUnit(series);
  const lines = { recent_return_mean: "training", evaluation_return_mean: "evaluation" };
  const format = (time) => number(Number(time.toPrecision(3)));
  return [{ title: `Recent return, by ${label} of play`, lines, axis: { label, format } }];
}

export function chartsBySteps(series) {
  const names = Object.keys(series).map((key) => /^(?:evaluation_)?metrics\/(.*)/s.exec(key)?.[1]);
  const gameMetrics = [...new Set(names.filter((name) => name != null))].sort().map((name) => ({
    title: name,
    lines: { [`metrics/${name}`]: "training", [`evaluation_metrics/${name}`]: "evaluation" },
  }));
  return [RETURN, RATING, ...gameMetrics, ...LEARNER];
}

// Draws a dashed line with its label at each of `marks`, which are places on the horizontal axis.
function drawMarks(chart, marks) {
  const [{ ctx, bbox }, scale] = [chart, uPlot.pxRatio];
  ctx.save();
  Object.assign(ctx, { strokeStyle: COLOURS[2], fillStyle: COLOURS[2], lineWidth: scale, textAlign: "left", textBaseline: "top" });
  ctx.font = `${11 * scale}px system-ui`;
  ctx.setLineDash([4 * scale, 3 * scale]);
  for (const [place, label] of marks) {
    const x = Math.max(bbox.left, Math.min(chart.valToPos(place, "x", true), bbox.left + bbox.width));
    ctx.stroke(new Path2D(`M ${x} ${bbox.top} v ${bbox.height}`));
    ctx.fillText(label, x + 3 * scale, bbox.top);
  }
  ctx.restore();
}

function plot({ title, lines, keys, isSize, axis: across = STEPS }, parent, getMarks) {
  const card = parent.appendChild(element("section", { className: "card" }, element("h2", {}, title)));
  const axis = (format) => ({
    stroke: "#8a8f98",
    grid: { stroke: "#8882", width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((value) => (value == null ? "" : format(value))),
  });
  // When the cursor is not on a point, the legend shows the newest value.
  const legend = (format) => (chart, value, index, at) =>
    format(at == null ? chart.data[index]?.findLast((each) => each != null) : value);
  const options = {
    width: 0,
    height: HEIGHT,
    padding: [8, 12, 0, 0],
    scales: { x: { time: false }, y: isSize ? { distr: 3 } : {} },
    axes: [
      { ...axis(tick), size: 28 },
      { ...axis(isSize ? roughBytes : tick), size: labelsWidth, space: 24, ...(isSize && decades) },
    ],
    cursor: { y: false, drag: { x: false }, sync: { key: across.label } },
    hooks: { draw: [(chart) => drawMarks(chart, getMarks())] },
    series: [
      { label: across.label, value: legend((value) => across.format(value ?? 0)) },
      ...keys.map((key) => ({
        label: lines[key],
        stroke: COLOURS[Object.keys(lines).indexOf(key)],
        width: 1.5,
        spanGaps: true,
        value: legend(isSize ? bytes : number),
      })),
    ],
  };
  const chart = new uPlot(options, [[], ...keys.map(() => [])], card.appendChild(element("div")));
  const observer = new ResizeObserver(([box]) => chart.setSize({ width: box.contentRect.width, height: HEIGHT }));
  observer.observe(card);
  return { chart, keys, observer };
}

export class Charts {
  #plots = [];
  #layout = "";
  #marks = [];

  // `chartsFor` lists the charts that may be drawn from some series. Those without a line are left out.
  constructor(parent, chartsFor) {
    this.parent = parent;
    this.chartsFor = chartsFor;
  }

  show(across, series, marks = []) {
    this.#marks = marks;
    const wanted = this.chartsFor(series)
      .map((chart) => ({ ...chart, keys: Object.keys(chart.lines).filter((key) => key in series) }))
      .filter((chart) => chart.keys.length);
    const layout = JSON.stringify(wanted.map((chart) => [chart.title, chart.keys]));
    if (layout !== this.#layout) {
      for (const { chart, observer } of this.#plots) {
        observer.disconnect();
        chart.destroy();
      }
      this.parent.replaceChildren();
      this.#plots = wanted.map((chart) => plot(chart, this.parent, () => this.#marks));
      this.#layout = layout;
    }
    for (const { chart, keys } of this.#plots) chart.setData([across, ...keys.map((key) => series[key])]);
  }

  // Puts every chart's cursor on this place of the horizontal axis.
  point(across) {
    for (const { chart } of this.#plots) chart.setCursor({ left: chart.valToPos(across, "x"), top: 0 });
  }
}
