// Strings always become text nodes, so nothing that a client names can be taken for markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const byId = (id) => document.getElementById(id);

export function showText(id, text) {
  Object.assign(byId(id), { textContent: text ?? "", hidden: !text });
}
