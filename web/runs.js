// Which prompts came from which tab. Session storage lets that outlast a reload.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { nodeKeys } from "./graph.js";

const KEY = "TensorRTAnvil.runs";
const KEPT = 1000;

const runs = JSON.parse(sessionStorage.getItem(KEY) ?? "{}"); // by prompt id

function update(id, facts) {
  runs[id] = { ...facts, ...runs[id] };
  for (const old of Object.keys(runs).slice(0, -KEPT)) delete runs[old];
  try {
    sessionStorage.setItem(KEY, JSON.stringify(runs));
  } catch (error) {
    console.warn("TensorRT Anvil: the nodes' status will not outlast a reload.", error); // the storage is full
  }
}

export function watchRuns(onChange) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...args) {
    const tab = { graph: app.rootGraph.id, path: app.extensionManager.workflow.activeWorkflow?.path, keys: nodeKeys() };
    let response;
    try {
      return (response = await queuePrompt.apply(this, args));
    } finally {
      // A refused prompt has no records, and those of the one before it no longer tell of this workflow.
      if (response?.prompt_id) update(response.prompt_id, tab);
      else update(`refused ${Date.now()}`, { ...tab, started: Date.now(), isRefused: true });
      onChange(!response?.prompt_id); // a file may be gone
    }
  };
  for (const event of ["execution_start", "anvil.status"]) {
    api.addEventListener(event, ({ detail }) => {
      if (runs[detail.prompt_id]?.started) return;
      update(detail.prompt_id, { started: Date.now() });
      onChange();
    });
  }
}

// The open tab's latest prompt: its records, and its nodes' keys when it was queued.
export async function latestRun() {
  const { activeWorkflow, openWorkflows } = app.extensionManager.workflow;
  // Two tabs may hold one graph's id, and saving a tab changes its path.
  const others = openWorkflows.map(({ path }) => path).filter((path) => path !== activeWorkflow?.path);
  const isOwn = ({ graph, path, started }) => started && graph === app.rootGraph.id && !others.includes(path);
  const own = Object.entries(runs).filter(([, run]) => isOwn(run));
  const [id, run] = own.sort(([, first], [, second]) => first.started - second.started).at(-1) ?? [];
  if (!id || run.isRefused) return {};
  const response = await api.fetchApi(`/anvil/status/${id}`).catch(() => undefined); // ComfyUI may be restarting
  const records = response?.ok ? await response.json() : {};
  return activeWorkflow === app.extensionManager.workflow.activeWorkflow ? { records, keys: run.keys } : {};
}
