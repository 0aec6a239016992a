// Small helpers for drawing. Names reach the page only as text nodes.

export const $ = (query) => document.querySelector(query);
export const count = (n) => n.toLocaleString("en");
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function show(node, text) {
  node.hidden = !text;
  if (node.textContent !== (text || "")) node.textContent = text || "";
}

// Builds a node's children only if what they show has changed, so that focus and clicks survive.
const drawn = new WeakMap();
export function fill(node, shown, build) {
  const key = JSON.stringify(shown);
  if (drawn.get(node) !== key) node.replaceChildren(...build());
  drawn.set(node, key);
}

// Hues a golden angle apart, at three lightnesses.
export function colourOf(server, name) {
  const number = server.classes.find((each) => each.name === name)?.colour;
  return number === undefined ? "#888" : `oklch(${[62, 74, 50][Math.floor(number / 7) % 3]}% 0.16 ${(260 + 137.508 * number) % 360})`;
}

export function captionOf(tile) {
  if (tile.label) return tile.label.join(", ") || "No class";
  return tile.isSkipped || tile.source === "skipped" ? "Skipped" : "No label yet";
}
