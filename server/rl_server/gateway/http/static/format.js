// Formats numbers, sizes, rates and times for display.
const formatter = (options) => new Intl.NumberFormat("en", options).format;
const threeDigits = formatter({ maximumSignificantDigits: 3 });
const sixDigits = formatter({ maximumSignificantDigits: 6 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 9 });

export const count = formatter({ maximumFractionDigits: 0 });
export const tenths = formatter({ maximumFractionDigits: 1 });

// Six digits, which is what the curves keep, and never fewer than the whole part has.
export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return Number(value.toPrecision(6)).toExponential();
  return size >= 1e6 ? count(value) : sixDigits(value);
}

// The label of a round value on an axis.
export const tick = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? compact(value) : number(value));

function withPrefix(value, unit) {
  if (value == null) return "–";
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1) / 0.9995) / 3), 3);
  return `${threeDigits(value / 1000 ** power)} ${["", "k", "M", "G"][power]}${unit}`;
}

export const bytes = (value) => (value == null ? "–" : `${count(value)} B`);
export const roughBytes = (value) => withPrefix(value, "B");
export const rate = (bps) => withPrefix(bps, "bit/s");

export function time(ms) {
  const isToday = new Date(ms).toDateString() === new Date().toDateString();
  return new Date(ms).toLocaleString(undefined, { timeStyle: "medium", dateStyle: isToday ? undefined : "medium" });
}
