// Adds the panels to this pack's nodes, and draws them again whenever what they show may have changed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addEnginePanel, drawEnginePanel, refusesFile } from "./engine_panel.js";
import { idOf, isOurs, nodeKeys, ourPaths } from "./graph.js";
import { after, replaceStalePanels } from "./panel.js";
import { latestRun, watchRuns } from "./runs.js";
import { addStatus, drawStatus, placeCards } from "./status.js";

// What failed stays in view while the user follows its advice.
function outdated({ state, headline, linked_files }) {
  const notes = state === "failed" ? [headline] : [];
  return { state: "idle", headline: "Changed since the latest run.", rows: {}, notes, linked_files };
}

async function draw(rereadsFiles) {
  const { records, keys } = ourPaths().length ? await latestRun() : {};
  const [uses, keysNow] = [new Map(), nodeKeys()];
  for (const path of ourPaths()) {
    const isOff = path.some(({ mode }) => mode === LiteGraph.NEVER || mode === 4); // muted or bypassed
    const id = idOf(path);
    let record = isOff ? undefined : records?.[id];
    const hasChanged = keys?.[id] !== keysNow[id] || (refusesFile(path.at(-1)) && record?.state !== "failed");
    if (record && hasChanged && record.state !== "working") record = outdated(record);
    for (const node of path) uses.set(node, [...(uses.get(node) ?? []), { path, record }]);
  }
  drawStatus(uses);
  for (const [node, itsUses] of uses) {
    drawEnginePanel(node, itsUses, rereadsFiles, redraw);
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
