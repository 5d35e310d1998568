// Strings always become text nodes, so a name from a client is never parsed as HTML.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const byId = (id) => document.getElementById(id);

export function showText(id, text) {
  Object.assign(byId(id), { textContent: text ?? "", hidden: !text });
}
