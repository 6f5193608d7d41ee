// What a node is doing. The front end's own box for this shows two lines, which cuts off most reasons.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addPanel, after } from "./panel.js";

// The front end writes a node's text to the widget of this name, and adds its own box if there is none.
const WIDGET = "$$node-text-preview";

// The server escapes markup, for the sake of that box.
const unescaped = (text) => text.replace(/&#(\d+);/g, (_, code) => String.fromCharCode(code));

const panels = new WeakMap();
let spokeInThisRun = new WeakSet();
let stopped; // the panel of the node that ended the latest run

export function addStatus(node) {
  const content = addPanel(node, WIDGET, "anvil-status", {
    setValue(value) {
      content.textContent = unescaped(String(value ?? ""));
      spokeInThisRun.add(node);
    },
  });
  content.role = "status";
  panels.set(node, content);
  // An export names its files, even if ComfyUI answers from its cache and it says nothing.
  after(node, "onExecuted", (output) => {
    const said = spokeInThisRun.has(node) ? content.textContent : "";
    const names = (output?.text ?? []).flatMap((text) => text.split("\n")).filter((name) => !said.includes(name));
    content.textContent = [said, ...names].join("\n").trim();
  });
}

// Or the node would go on saying that it is building.
function showStop({ node_id, node_type }, text) {
  const node = app.canvas.graph.getNodeById(String(node_id).split(":").at(-1));
  stopped = node?.type === node_type ? panels.get(node) : undefined;
  stopped?.replaceChildren(text);
}

api.addEventListener("execution_start", () => {
  spokeInThisRun = new WeakSet();
  stopped?.replaceChildren(); // a loader that succeeds may say nothing
  stopped = undefined;
});
api.addEventListener("execution_interrupted", ({ detail }) => showStop(detail, "Cancelled."));
api.addEventListener("execution_error", ({ detail }) =>
  showStop(detail, `Stopped. ${detail.exception_message.trim()}`),
);
