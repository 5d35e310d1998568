// Strings always become text nodes, so a name from a client is never parsed as HTML.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const byId = (id) => document.getElementById(id);

// Like replaceChildren, but changes only what differs, so that the keyboard's focus and selected text stay.
export function update(parent, children) {
  children.forEach((wanted, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(wanted);
    else if (present.nodeName !== wanted.nodeName) present.replaceWith(wanted);
    else if (present.isEqualNode(wanted)) return;
    else if (wanted instanceof Text) present.data = wanted.data;
    else {
      for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
      update(present, [...wanted.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export function showText(id, text) {
  update(byId(id), [new Text(text ?? "")]);
  byId(id).hidden = !text;
}
