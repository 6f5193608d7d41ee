// A block of text on a node, as tall as its content.
const MARGIN = 8;

const href = new URL("panel.css", import.meta.url);
document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));

// append() never parses text, so a file cannot bring markup.
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function facts(rows) {
  const cells = Object.entries(rows).flatMap(([label, value]) => [element("dt", "", label), element("dd", "", value)]);
  return element("dl", "", ...cells);
}

export function after(owner, method, action) {
  const original = owner[method];
  owner[method] = function (...args) {
    const result = original?.apply(this, args);
    action(...args);
    return result;
  };
}

export function addPanel(node, name, className) {
  const content = element("div", className);
  let height = 0;
  const getHeight = () => height && height + 2 * MARGIN;
  const widget = node.addDOMWidget(name, "anvil_panel", element("div", "anvil-panel", content), {
    serialize: false, // keeps it out of the API prompt
    hideInPanel: true,
    hideOnZoom: false,
    margin: MARGIN,
    getMinHeight: getHeight,
    getMaxHeight: getHeight,
  });
  widget.serialize = false; // and this out of the saved workflow
  new ResizeObserver(() => {
    if (content.offsetParent) height = content.offsetHeight; // it has none while it is off the screen
    if (node.graph) node.arrange(); // left to the next frame, it would grow after its outline is drawn
    node.setDirtyCanvas(true, true);
  }).observe(content);
  return content;
}

// After an undo or a change of tab, Nodes 2.0 goes on showing the elements of the earlier node with that id.
export function replaceStalePanels(node) {
  const drawn = document.querySelector(`.lg-node[data-node-id="${CSS.escape(node.id)}"]`);
  for (const { type, element: own } of node.widgets) {
    const shown = type === "anvil_panel" && drawn?.querySelector(`.${own.firstChild.className}`)?.parentElement;
    if (shown && shown !== own) shown.replaceWith(own);
  }
}
