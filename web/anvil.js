// Adds the panels to this pack's nodes.
import { app } from "../../scripts/app.js";
import { addEnginePanel, refreshEnginePanels } from "./engine_panel.js";
import { addStatus } from "./status.js";

// By folder, not by id: an earlier pack that is installed keeps its own nodes under the ids that this one aliases.
const MODULE = `custom_nodes.${decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-2))}`;

app.registerExtension({
  name: "TensorRTAnvil",
  nodeCreated(node) {
    if (node.constructor.nodeData?.python_module !== MODULE) return;
    addEnginePanel(node);
    addStatus(node);
  },
  refreshComboInNodes: () => refreshEnginePanels(),
});
