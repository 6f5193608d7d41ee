// On the loaders: what the chosen engines hold, and whether this machine can run them.
import { api } from "../../scripts/api.js";
import { valueOf } from "./graph.js";
import { addPanel, element, facts } from "./panel.js";

const LOADERS = {
  AnvilLoad: { inputs: ["engine_name"], notFiles: {} },
  AnvilLoadVAE: {
    inputs: ["encoder", "decoder"],
    notFiles: { auto: "An engine that suits is chosen when the workflow runs.", pytorch: "Runs in PyTorch." },
  },
};
const MIN_WIDTH = 380;

const panels = new WeakMap();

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
  const refusal = Object.keys(summary.rows).length ? "Cannot run on this machine. " : "Cannot be loaded. ";
  const verdict = summary.runs_here
    ? element("p", "anvil-runs", "The file suits this machine.")
    : element("p", "anvil-refused", element("b", "", refusal), summary.reason);
  return [verdict, facts(summary.rows)];
}

async function contentFor({ input, name, exported }, notFiles) {
  if (exported) return [...(await describe(input, exported)), ...note("As of the latest run.")];
  if (name === undefined) return note("The linked node names the engine when the workflow runs.");
  if (!name) return note("No engine is chosen. Make one with Export Engine, then press R to list it.");
  return Object.hasOwn(notFiles, name) ? note(notFiles[name]) : describe(input, name);
}

export function addEnginePanel(node) {
  const inputs = LOADERS[node.comfyClass]?.inputs;
  if (!inputs) return;
  panels.set(node, { content: addPanel(node, "anvil_engines", "anvil-engines") });
  node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  // The server takes an export's names here, but a list's socket would refuse the link.
  for (const socket of node.inputs) if (inputs.includes(socket.name)) socket.type = "COMBO,STRING";
}

export const refusesFile = (node) => Boolean(panels.get(node)?.content.querySelector(".anvil-refused"));

export async function drawEnginePanel(node, uses, rereadsFiles, onDrawn) {
  const panel = panels.get(node);
  if (!panel) return;
  const { inputs, notFiles } = LOADERS[node.comfyClass];
  const choice = (input, { path, record }) => {
    const name = valueOf(path, input);
    return JSON.stringify({ input, name, exported: name === undefined ? record?.linked_files?.[input] : undefined });
  };
  const choices = [...new Set(inputs.flatMap((input) => uses.map((use) => choice(input, use))))];
  const isNew = String(choices) !== String(panel.choices);
  if (!isNew && !rereadsFiles) return;
  panel.choices = choices;
  if (isNew) panel.content.ariaBusy = "true";
  const sections = await Promise.all(
    choices.map(JSON.parse).map(async (each) => {
      const heading = inputs.length > 1 ? [element("h4", "", each.input)] : [];
      return element("section", "", ...heading, ...(await contentFor(each, notFiles)));
    }),
  );
  if (panel.choices !== choices) return; // a later call has overtaken this one
  panel.content.replaceChildren(...sections);
  panel.content.ariaBusy = "false";
  onDrawn();
}
