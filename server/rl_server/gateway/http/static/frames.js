// Fetches and draws one image of a stored episode. Frames come several to a file, and one exact when paused.
import { element } from "./dom.js";
import { fetchPicture } from "./link.js";

const FRAMES_PER_FILE = 12;
const MAX_FILES = 256;
const SHOWN_HEIGHT = 260;

export class Frames {
  #files = new Map();
  #canvas = element("canvas");
  #caption = element("figcaption");

  constructor(name, image, query) {
    Object.assign(this, { name, image, query });
    this.figure = element("figure", {}, this.#canvas, this.#caption);
  }

  // `steps` lists the stored steps of a page. Returns the frame of the one at `at`, for `draw`.
  async load(steps, at, exact) {
    if (exact) return { bitmap: await this.#file({ start: steps[at], exact }), index: 0, frames: 1 };
    const fileOf = (step) => Math.floor(step / FRAMES_PER_FILE);
    const fetchFileAt = (step) => {
      const own = steps.filter((each) => fileOf(each) === fileOf(step));
      return [own, this.#file({ start: own[0], count: own.at(-1) + 1 - own[0] })];
    };
    const [own, file] = fetchFileAt(steps[at]);
    const bitmap = await file;
    const next = steps.find((each) => each > own.at(-1));
    if (next !== undefined) fetchFileAt(next)[1].catch(() => {});
    return { bitmap, index: own.indexOf(steps[at]), frames: own.length };
  }

  draw({ bitmap, index, frames }) {
    const [width, height] = [bitmap.width, bitmap.height / frames];
    Object.assign(this.#canvas, { width, height });
    this.#canvas.style.width = `${Math.max(1, Math.round(SHOWN_HEIGHT / height)) * width}px`;
    this.#canvas.getContext("2d").drawImage(bitmap, 0, -index * height);
    this.#caption.textContent = `${this.name}, ${width} × ${height}`;
  }

  #file(wanted) {
    const path = `episode/frames?${this.query({ image: this.image, ...wanted })}`;
    if (!this.#files.has(path)) {
      if (this.#files.size >= MAX_FILES) this.#files.delete(this.#files.keys().next().value);
      this.#files.set(path, fetchPicture(path));
      this.#files.get(path).catch(() => this.#files.delete(path));
    }
    return this.#files.get(path);
  }
}
