// Formats numbers, sizes and rates for display.
const formatter = (options) => new Intl.NumberFormat("en", options).format;
const short = formatter({ maximumSignificantDigits: 3 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });

export const count = formatter({ maximumFractionDigits: 0 });

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return value.toExponential(1);
  return size >= 1e4 ? compact(value) : short(value);
}

function withPrefix(value, unit) {
  if (value == null) return "–";
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1) / 0.9995) / 3), 3);
  return `${short(value / 1000 ** power)} ${["", "k", "M", "G"][power]}${unit}`;
}

export const bytes = (value) => withPrefix(value, "B");
export const rate = (bps) => withPrefix(bps, "bit/s");
