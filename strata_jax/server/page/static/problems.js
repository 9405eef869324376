// The messages above the box. Each topic has one at most, which whatever cures it clears.

import { byId, element } from "./dom.js";

const shown = new Map();

export function showProblem(topic, text) {
  if (shown.get(topic)?.textContent === text) return; // or a screen reader would repeat it
  clearProblem(topic);
  shown.set(topic, element("p", {}, text));
  byId("problems").append(shown.get(topic));
}

export function clearProblem(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
