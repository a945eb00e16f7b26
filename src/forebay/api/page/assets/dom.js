// Building elements, and writing figures. Strings only ever become text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

function fill(node, { style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  Object.assign(node.style, style); // The content security policy forbids the style attribute, but not the object.
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Makes a node's children like these, in place, so that focus, selection and transitions survive each update. */
export function patch(parent, children) {
  children.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== child.data) old.data = child.data;
    } else {
      for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        if (name === "style") old.style.cssText = value;
        else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, [...child.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** `choices` are pairs of a value and a label. The selection is kept as long as its value is among them. */
export function offer(select, choices) {
  const chosen = select.value;
  patch(select, choices.map(([value, label]) => html("option", { value }, label)));
  select.value = choices.some(([value]) => value === chosen) ? chosen : choices[0]?.[0];
  showChoice(select);
}

/** A select cannot wrap a long name. So it is transparent, and lies over a copy of its label that can. */
export function showChoice(select) {
  patch(select.previousElementSibling, [new Text(select.selectedOptions[0]?.text ?? "")]);
}

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");

export const number = known((value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }));
export const percent = known((share) => `${number(share * 100)}%`);
export const duration = known((seconds) => (seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`));

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** power).toPrecision(size / 1024 ** power < 1000 ? 3 : 4))} ${UNITS[power]}`;
}
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
