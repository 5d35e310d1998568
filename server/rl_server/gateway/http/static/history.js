import { ask } from "./link.js";

const MAX_POINTS = 2000;

// One policy's curves. After the first time it asks only for the last point and any new ones.
export class History {
  steps = [];
  series = {};
  #settled = null;
  #seen = null;

  constructor(name) {
    this.name = name;
  }

  async follow(policy) {
    // The server writes a point up to a second after the status shows it, so each change is fetched twice.
    const progress = `${policy.version} ${policy.evaluation_episodes}`;
    if (progress === this.#settled) return;
    const last = this.steps.at(-1) ?? 0;
    const since = last > policy.steps_trained || this.steps.length > MAX_POINTS ? 0 : last;
    const news = await ask(`history?${new URLSearchParams({ policy: this.name, since })}`);
    [this.#settled, this.#seen] = [this.#seen, progress];
    const kept = this.steps.filter((steps) => steps < (since && (news.steps[0] ?? Infinity))).length;
    const column = (from, key, length) => (from[key] ?? Array(length).fill(null)).slice(0, length);
    const keys = Object.keys({ ...(kept ? this.series : {}), ...news.series });
    const joined = (key) => [...column(this.series, key, kept), ...column(news.series, key, news.steps.length)];
    this.series = Object.fromEntries(keys.map((key) => [key, joined(key)]));
    this.steps = [...this.steps.slice(0, kept), ...news.steps];
  }
}
