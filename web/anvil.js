// Adds the panels to this pack's nodes, and draws them again whenever what they show may have changed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addEnginePanel, drawEnginePanel } from "./engine_panel.js";
import { after, replaceStalePanels } from "./panel.js";
import { latestRecords, watchRuns } from "./runs.js";
import { addStatus, drawStatus, placeCards } from "./status.js";

// By folder, not by id: an earlier pack that is installed keeps its own nodes under the ids that this one aliases.
const MODULE = `custom_nodes.${decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2))}`;
const isOurs = (node) => node.constructor.nodeData?.python_module === MODULE;

// Each of the pack's nodes, after the subgraph nodes that it lies in. A subgraph may be used more than once.
function* pathsIn(graph, above = []) {
  for (const node of graph.nodes) {
    if (node.isSubgraphNode()) yield* pathsIn(node.subgraph, [...above, node]);
    else if (isOurs(node)) yield [...above, node];
  }
}

async function draw(rereadsFiles) {
  const records = pathsIn(app.rootGraph).next().done ? {} : await latestRecords();
  const uses = new Map();
  for (const path of pathsIn(app.rootGraph)) {
    const isOff = path.some(({ mode }) => mode === LiteGraph.NEVER || mode === 4); // muted or bypassed
    const record = isOff ? undefined : records[path.map(({ id }) => id).join(":")];
    for (const node of path) uses.set(node, [...(uses.get(node) ?? []), { path, record }]);
  }
  drawStatus(uses);
  for (const [node, itsUses] of uses) {
    drawEnginePanel(node, itsUses, rereadsFiles);
    node.graph.events.addEventListener("node:property:changed", onBypass); // once for each graph
    if (node.graph === app.canvas.graph) replaceStalePanels(node);
  }
}

const onBypass = ({ detail }) => detail.property === "mode" && redraw();

let wanted, isDrawing;

async function redraw(rereadsFiles = false) {
  wanted = { rereadsFiles: rereadsFiles || wanted?.rereadsFiles };
  if (isDrawing) return;
  isDrawing = true;
  try {
    while (wanted) {
      await new Promise((resolve) => setTimeout(resolve, 50)); // changes come in bursts
      const now = wanted;
      wanted = undefined;
      await draw(now.rereadsFiles);
    }
  } finally {
    isDrawing = false;
  }
}

app.registerExtension({
  name: "TensorRTAnvil",
  setup() {
    after(app.canvas, "onDrawForeground", placeCards);
    app.canvas.canvas.addEventListener("litegraph:set-graph", () => redraw()); // into or out of a subgraph
    watchRuns(redraw);
    // The queue has changed, as at the end of a prompt.
    api.addEventListener("status", ({ detail }) => redraw(detail?.exec_info?.queue_remaining === 0));
    for (const event of ["anvil.status", "graphChanged"]) api.addEventListener(event, () => redraw());
  },
  nodeCreated(node) {
    if (!isOurs(node)) return;
    addStatus(node);
    addEnginePanel(node);
    for (const hook of ["onAdded", "onConnectionsChange"]) after(node, hook, () => redraw());
    for (const widget of node.widgets) after(widget, "callback", () => redraw());
  },
  afterConfigureGraph: () => void redraw(),
  refreshComboInNodes: () => void redraw(true),
});
