import { callApi } from "./link.js";

const MAX_POINTS = 2000;

// One policy's curves. After the first request, only the last point and any newer ones are fetched.
export class History {
  steps = [];
  series = {};
  lessons = [];
  #fetchedTwice = null;
  #fetchedOnce = null;

  constructor(name, run) {
    this.name = name;
    this.run = run;
  }

  async update(policy) {
    // The server writes a point up to a second after the status shows it, so each change is fetched twice.
    const progress = `${policy.version} ${policy.evaluation_episodes} ${policy.lesson?.number}`;
    if (progress === this.#fetchedTwice) return;
    const last = this.steps.at(-1) ?? 0;
    const since = last > policy.steps_trained || this.steps.length > MAX_POINTS ? 0 : last;
    const fetched = await callApi(`history?${new URLSearchParams({ policy: this.name, since })}`);
    [this.#fetchedTwice, this.#fetchedOnce] = [this.#fetchedOnce, progress];
    this.lessons = fetched.lessons;
    const kept = this.steps.filter((steps) => steps < (since && (fetched.steps[0] ?? Infinity))).length;
    const column = (from, key, length) => (from[key] ?? Array(length).fill(null)).slice(0, length);
    const keys = Object.keys({ ...(kept ? this.series : {}), ...fetched.series });
    const joined = (key) => [...column(this.series, key, kept), ...column(fetched.series, key, fetched.steps.length)];
    this.series = Object.fromEntries(keys.map((key) => [key, joined(key)]));
    this.steps = [...this.steps.slice(0, kept), ...fetched.steps];
  }
}
