// The form for the caps. Only a field that the admin has edited is sent, because the others may be out of date.
import { byId } from "./dom.js";
import { callApi } from "./link.js";

const form = byId("limits");
const edited = new Set();
form.oninput = (event) => edited.add(event.target);

export function showCaps(limits) {
  form.hidden = false;
  for (const input of form.querySelectorAll("input")) {
    const bps = limits[`${input.name}_bps`];
    const text = bps ? `${bps / 1000} kbit/s` : "";
    if (!edited.has(input) && input.value !== text) input.value = text;
  }
}

export async function applyCaps() {
  const sent = [...edited].map((input) => [input, input.value]);
  const body = Object.fromEntries(sent.map(([input, text]) => [input.name, text.trim() || null]));
  const limits = await callApi("limits", "PATCH", body);
  for (const [input, text] of sent) if (input.value === text) edited.delete(input);
  showCaps(limits);
}
