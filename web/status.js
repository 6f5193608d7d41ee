// What a node did in its workflow's latest prompt.
import { app } from "../../scripts/app.js";
import { addPanel, element, facts } from "./panel.js";

// Each state has a sign as well as a colour.
const LOOKS = {
  working: ["…", "#3b7dd8"],
  success: ["✓", "#2e8b4a"],
  warning: ["!", "#a86f00"],
  partial: ["◐", "#a86f00"],
  pytorch: ["○", "#b85415"],
  failed: ["✕", "#d1392f"],
  stopped: ["■", "#666"],
  idle: ["–", "#666"],
};

const panels = new WeakMap();
const cards = new Map(); // A subgraph node takes no panel, so its status hangs below it.

export function addStatus(node) {
  panels.set(node, Object.assign(addPanel(node, "anvil_status", "anvil-status"), { role: "status" }));
}

// With a title it folds to one line.
function section(record, title) {
  const [sign, colour] = LOOKS[record.state];
  const { headline, notes } = record;
  const line = (tag, text) => element(tag, "anvil-headline", element("span", "", sign), text);
  const body = [facts(record.rows), ...notes.map((note) => element("p", "", note))];
  const speed = record.speed_up ? `${record.speed_up.toFixed(2)}x. ` : "";
  const made = title
    ? element("details", "", line("summary", `${title}: ${speed}${headline}`), element("section", "", ...body))
    : element("section", "", line("p", headline), ...body);
  made.dataset.state = record.state;
  made.style.setProperty("--anvil-state", colour);
  return made;
}

function titleOf(node, path, isOneOfMany) {
  if (node !== path.at(-1)) return path.at(-1).title.replace(" (TensorRT Anvil)", "");
  return isOneOfMany && `In ${path.at(-2).title} #${path.at(-2).id}`;
}

// `uses` has, for each node, a path and a record for every time that it, or a node inside it, is in the workflow.
export function drawStatus(uses) {
  for (const [node, card] of cards) if (!uses.has(node) && cards.delete(node)) card.remove();
  for (const [node, all] of uses) {
    if (node.isSubgraphNode() && !cards.has(node)) {
      cards.set(node, app.canvas.canvas.parentElement.appendChild(element("div", "anvil-panel anvil-card")));
    }
    const known = all.filter(({ record }) => record);
    const parts = known.map(({ record, path }) => [record, titleOf(node, path, all.length > 1)]);
    const panel = panels.get(node) ?? cards.get(node);
    if (panel.drawn === (panel.drawn = JSON.stringify(parts))) continue; // or selected text would be lost
    panel.replaceChildren(...parts.map((part) => section(...part)));
  }
  placeCards();
}

export function placeCards() {
  const { graph, ds } = app.canvas;
  for (const [node, card] of cards) {
    const [left, top, width, height] = node.boundingRect;
    card.hidden = node.graph !== graph;
    card.style.width = `${Math.max(width, 240)}px`;
    card.style.transform = `scale(${ds.scale}) translate(${left + ds.offset[0]}px, ${top + height + ds.offset[1]}px)`;
  }
}
