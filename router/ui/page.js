// DOM functions for all panels.
// Text reaches the page only through `element` and `textContent`, so it is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== "" && child !== null));
  return made;
}

// Marks an element as the same one from one refresh to the next, wherever it stands among its siblings.
export function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

// `columns` maps each cell's class to its heading. On a narrow screen, every cell shows that heading itself.
export function tableHead(columns) {
  const headings = Object.entries(columns).map(([name, heading]) => element("th", `cell-${name}`, heading));
  return keyed("head", element("thead", "", element("tr", "", ...headings)));
}

export function tableRow(columns, values) {
  const cells = Object.entries(columns).map(([name, heading]) => {
    const cell = element("td", `cell-${name}`, values[name]);
    cell.dataset.label = heading;
    return cell;
  });
  return element("tr", "cells", ...cells);
}

export function wideRow(columns, ...children) {
  const cell = element("td", "", ...children);
  cell.colSpan = Object.keys(columns).length;
  return element("tr", "wide", cell);
}

// Whether an element has the keyboard's focus or selected text, which it would lose if it were moved or replaced.
export function isInUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(node, true));
}

// Makes `parent`'s children equal to `wanted`, and touches only the nodes that differ.
export function update(parent, wanted) {
  const identity = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;
  const present = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const nodes = wanted.map((fresh, index) => {
    const old = present.get(identity(fresh, index));
    present.delete(identity(fresh, index));
    if (old && !old.isEqualNode(fresh)) updateNode(old, fresh);
    return old ?? fresh;
  });
  for (const gone of present.values()) gone.remove();
  let next = null;
  for (const node of nodes.reverse()) {
    const stays = node.parentNode === parent && (node.nextSibling === next || isInUse(node));
    if (!stays) parent.insertBefore(node, next);
    next = node;
  }
}

function updateNode(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the content security policy forbids the attribute itself
    else old.setAttribute(name, value);
  }
  update(old, [...fresh.childNodes]);
}

export const setText = (node, text) => update(node, text ? [new Text(text)] : []);

// Shows an error in one of the page's notices, or hides that notice. A key that was never entered is no fault.
export function showProblem(id, error) {
  setText(byId(id), error?.message ?? "");
  byId(id).hidden = !error;
  byId(id).classList.toggle("bad", Boolean(error) && error.kind !== "no key");
}

export const count = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds < 100 ? 2 : 0)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
