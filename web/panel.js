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

export function after(owner, method, action) {
  const original = owner[method];
  owner[method] = function (...args) {
    const result = original?.apply(this, args);
    action(...args);
    return result;
  };
}

export function addPanel(node, name, className, options = {}) {
  const content = element("div", className);
  let height = 0;
  const getHeight = () => height + 2 * MARGIN;
  const widget = node.addDOMWidget(name, "anvil_panel", element("div", "anvil-panel", content), {
    serialize: false, // keeps it out of the API prompt
    hideInPanel: true,
    hideOnZoom: false,
    margin: MARGIN,
    getMinHeight: getHeight,
    getMaxHeight: getHeight,
    ...options,
  });
  widget.serialize = false; // and this out of the saved workflow
  new ResizeObserver(() => {
    if (content.offsetParent) height = content.offsetHeight; // it has none while it is off the screen
    if (node.graph) node.arrange(); // left to the next frame, it would grow after its outline is drawn
    node.setDirtyCanvas(true, true);
  }).observe(content);
  return content;
}
