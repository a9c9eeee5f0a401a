// Formatting and building blocks. All text reaches the page as text nodes.

export const $ = id => document.getElementById(id);
export const count = number => Math.round(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = name => name.replaceAll("_", " ");
export const bytes = number => number < 2 ** 30 ? `${count(number / 2 ** 20)} MiB` : `${(number / 2 ** 30).toFixed(1)} GiB`;

export function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

export function clockTime(seconds) {
  const date = new Date(seconds * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

export function withState(node, state) {
  node.dataset.state = state;
  return node;
}

// Both leave alone what has not changed, so that a selection or an open section outlives a poll.
export function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

export function setList(id, items, draw) {
  const drawn = new Map([...$(id).children].map(node => [node.source, node]));
  const sources = items.map(item => JSON.stringify(item));
  if (sources.join() === [...drawn.keys()].join()) return;
  $(id).replaceChildren(...sources.map((source, i) => drawn.get(source) ?? Object.assign(draw(items[i]), {source})));
}
