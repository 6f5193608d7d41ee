// On the loaders: what the chosen engines hold, and whether this machine can run them.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addPanel, after, element } from "./panel.js";

const LOADERS = {
  AnvilLoad: { inputs: ["engine_name"], exporter: "AnvilExport", notFiles: {} },
  AnvilLoadVAE: {
    inputs: ["encoder", "decoder"],
    exporter: "AnvilExportVAE",
    notFiles: { auto: "An engine that suits is chosen when the workflow runs.", pytorch: "Runs in PyTorch." },
  },
};
const MIN_WIDTH = 380;

const refreshers = new WeakMap();

const note = (text) => [element("p", "anvil-note", text)];

async function describe(input, name) {
  let summary;
  try {
    const response = await api.fetchApi(`/anvil/summary?${new URLSearchParams({ input, name })}`);
    if (!response.ok) throw new Error(`status ${response.status}`);
    summary = await response.json();
  } catch (error) {
    return note(`ComfyUI did not describe ${name} (${error.message}). See its log, then press R to ask again.`);
  }
  const rows = Object.entries(summary.rows).flatMap(([label, value]) => [
    element("dt", "", label),
    element("dd", "", value),
  ]);
  const refusal = rows.length ? "Cannot run on this machine. " : "Cannot be loaded. ";
  const verdict = summary.runs_here
    ? element("p", "anvil-runs", "Runs on this machine.")
    : element("p", "anvil-refused", element("b", "", refusal), summary.reason);
  return [verdict, element("dl", "", ...rows)];
}

function linkTo(node, input) {
  const slot = node.findInputSlot(input);
  return node.graph && node.inputs[slot]?.link != null ? { origin: node.getInputNode(slot) } : null;
}

async function contentFor(node, input) {
  const { exporter, notFiles } = LOADERS[node.comfyClass];
  const link = linkTo(node, input);
  // A primitive node writes its value into the widget. Any other decides when it runs.
  if (link && link.origin?.type !== "PrimitiveNode") {
    const exported = link.origin?.type === exporter && app.nodeOutputs[link.origin.id]?.text?.[0];
    if (!exported) return note("The linked node names the engine when the workflow runs.");
    return [...(await describe(input, exported)), ...note("As of the latest export.")];
  }
  const name = node.widgets.find((widget) => widget.name === input).value;
  if (!name) return note("No engine is chosen. Make one with Export Engine, then press R to list it.");
  return Object.hasOwn(notFiles, name) ? note(notFiles[name]) : describe(input, name);
}

export function addEnginePanel(node) {
  const inputs = LOADERS[node.comfyClass]?.inputs;
  if (!inputs) return;
  const content = addPanel(node, "anvil_engines", "anvil-engines");
  node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  // The server takes an export's names here, but a list's socket would refuse the link.
  for (const socket of node.inputs) if (inputs.includes(socket.name)) socket.type = "COMBO,STRING";

  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    content.ariaBusy = "true";
    // Loading a workflow sets values and links one after another, and only the outcome matters.
    await new Promise((resolve) => setTimeout(resolve));
    if (turn !== latest || !node.graph) return;
    const parts = await Promise.all(inputs.map((input) => contentFor(node, input)));
    if (turn !== latest) return;
    const heading = (index) => (inputs.length > 1 ? [element("h4", "", inputs[index])] : []);
    content.replaceChildren(...parts.map((part, index) => element("section", "", ...heading(index), ...part)));
    content.ariaBusy = "false";
  }
  refreshers.set(node, refresh);
  for (const hook of ["onAdded", "onConfigure", "onConnectionsChange"]) after(node, hook, refresh);
  for (const widget of node.widgets.filter(({ name }) => inputs.includes(name))) after(widget, "callback", refresh);
}

export function refreshEnginePanels(wanted = () => true) {
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
    for (const node of graph.nodes) if (refreshers.has(node) && wanted(node)) refreshers.get(node)();
  }
}

api.addEventListener("executed", ({ detail }) =>
  refreshEnginePanels((node) => node.inputs.some(({ name }) => String(linkTo(node, name)?.origin?.id) === detail.node)),
);
