// Reads the open workflow. A path is a node, after the subgraph nodes that it lies in.
import { app } from "../../scripts/app.js";

const MODELS = ["MODEL", "VAE", "UPSCALE_MODEL", "INTERP_MODEL"];

// By folder, not by id: an earlier pack that is installed keeps its own nodes under the ids that this one aliases.
const MODULE = `custom_nodes.${decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2))}`;
export const isOurs = (node) => node.constructor.nodeData?.python_module === MODULE;

export const idOf = (path) => path.map(({ id }) => id).join(":");

// A subgraph may be used more than once.
function* pathsIn(graph, above = []) {
  for (const node of graph.nodes) {
    if (node.isSubgraphNode()) yield* pathsIn(node.subgraph, [...above, node]);
    else yield [...above, node];
  }
}

export const ourPaths = () => [...pathsIn(app.rootGraph)].filter((path) => isOurs(path.at(-1)));

// The input's value, which a subgraph node may hold. Undefined if a linked node decides it when it runs.
export function valueOf(path, name) {
  const node = path.at(-1);
  const link = node.graph.getLink(node.inputs?.find((input) => input.name === name)?.link);
  if (link?.originIsIoNode) return valueOf(path.slice(0, -1), path.at(-2).inputs[link.origin_slot].name);
  // A primitive node writes its value into the widget.
  if (link && node.graph.getNodeById(link.origin_id)?.type !== "PrimitiveNode") return undefined;
  return node.widgets?.find((widget) => widget.name === name)?.value ?? "";
}

// Without seeds, which change by themselves after each run, and without previews.
const isSetting = ({ serialize, options, linkedWidgets, name }) =>
  serialize !== false && options?.serialize !== false && !(linkedWidgets && name.includes("seed"));
const settingsOf = (node) => node?.widgets?.filter(isSetting) ?? [];

function describe(path) {
  const node = path.at(-1);
  const linked = (name) => settingsOf(node.getInputNode(node.findInputSlot(name))).map(({ value }) => value);
  const values = settingsOf(node).map(({ name }) => valueOf(path, name) ?? linked(name));
  // Other packs' widgets may hold any object, even a cyclic one.
  const plain = (value) => (value && typeof value === "object" ? Object.values(value).map(String) : value);
  return [idOf(path), path.map(({ mode }) => mode), values.map(plain)];
}

// For each of the pack's nodes, a number that changes with its settings and with any node that hands on its kind of
// model. Links are not followed, as Set and Get nodes and pipes carry a model without one of that type.
export function nodeKeys() {
  const paths = [...pathsIn(app.rootGraph)];
  const chain = (type) =>
    paths.flatMap((path) => {
      const { outputs = [], graph } = path.at(-1);
      const links = outputs.filter((output) => output.type === type).flatMap(({ links }) => links ?? []);
      const targets = links.map((link) => String(graph.getLink(link)?.target_id)).sort();
      return targets.length ? [JSON.stringify([describe(path), targets])] : [];
    });
  const key = (path) => {
    const sockets = [...path.at(-1).inputs, ...path.at(-1).outputs];
    const chains = MODELS.filter((model) => sockets.some(({ type }) => type === model)).flatMap(chain);
    const text = JSON.stringify([describe(path), chains.sort()]);
    return [...text].reduce((hash, letter) => (Math.imul(hash, 31) + letter.codePointAt(0)) | 0, 0);
  };
  return Object.fromEntries(ourPaths().map((path) => [idOf(path), key(path)]));
}
