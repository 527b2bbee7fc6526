// Builds and updates elements. Strings only ever become text nodes, so nothing can inject markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const nothing = (text) => html("p", { class: "nothing" }, text);

/** Changes only what differs, so that focus, a selection and an open <details> survive. */
export function show(id, ...children) {
  patchChildren(document.getElementById(id), html("div", {}, ...children));
}

function patchChildren(parent, model) {
  const keyed = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = [...model.childNodes];
  wanted.forEach((next, i) => {
    const here = parent.childNodes[i] ?? null;
    const old = next.dataset?.key ? keyed.get(next.dataset.key) : !here?.dataset?.key && here;
    if (old?.nodeName !== next.nodeName) return parent.insertBefore(next, here);
    if (old !== here) parent.insertBefore(old, here);
    patch(old, next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, next) {
  if (old.isEqualNode(next)) return;
  if (old.nodeType === Node.TEXT_NODE) return old.replaceData(0, old.length, next.data);
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) old.setAttribute(name, value);
  patchChildren(old, next);
}
