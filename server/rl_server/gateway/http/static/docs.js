// Renders the API reference from openapi.json.
import { element } from "./dom.js";

function typeOf(schema = {}) {
  if (schema.$ref) return schema.$ref.split("/").at(-1);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum) return schema.enum.map((each) => `"${each}"`).join(" or ");
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  return schema.additionalProperties ? `map of ${typeOf(schema.additionalProperties)}` : schema.type;
}

function card(title, description, rows) {
  const row = (cells) => element("tr", {}, ...cells.map((text) => element("td", {}, text ?? "")));
  const table = element("table", { className: "fields" }, ...rows.map(row));
  return element("section", { className: "card" }, element("h2", {}, title), description ?? "", table);
}

function operation(path, method, { description, parameters = [], requestBody, responses }) {
  const bodies = (label, content = {}) =>
    Object.entries(content).map(([media, { schema }]) => [label, typeOf(schema) ?? media, ""]);
  return card(`${method.toUpperCase()} ${path}`, description, [
    ...parameters.map((each) => [`?${each.name}=`, typeOf(each.schema), each.description]),
    ...bodies("Takes", requestBody?.content),
    ...bodies("Gives", responses[200].content),
  ]);
}

const { info, paths, components } = await (await fetch("openapi.json")).json();
const fields = (schema) => Object.entries(schema.properties).map(([key, each]) => [key, typeOf(each), each.description]);
document.querySelector("main").append(
  element("p", {}, info.description),
  ...Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map((each) => operation(path, ...each))),
  ...Object.entries(components.schemas).map(([name, schema]) => card(name, schema.description, fields(schema))),
);
