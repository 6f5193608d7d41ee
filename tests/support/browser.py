"""ComfyUI's own front end in headless Chromium, against a real server on the loopback address."""

import contextlib
import json
import os
import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks.server import running_server

_BROWSERS = (
    "chromium", "chromium-browser", "google-chrome", r"%ProgramFiles(x86)%\Microsoft\Edge\Application\msedge.exe",
)  # fmt: skip
# The front end asks the internet for news, and gets no answer.
_FLAGS = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "LiteGraph.Node.TooltipDelay": 100,
    "LiteGraph.Canvas.MaximumFps": 5,  # it is drawn without a GPU
}
_PATIENCE_MS = 180_000  # a build on a busy machine
# The front end catches what an extension throws, and only logs it.
_CAUGHT = re.compile(r"Error (calling|loading) extension|\[vite:preloadError")
# Its own loadApiJson() would keep values from the last graph's nodes with the same ids.
_OPEN = """async ([prompt, inView]) => {
    await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
    for (const [id, { class_type }] of Object.entries(prompt)) {
        const pos = inView.includes(id) ? [100 + 420 * inView.indexOf(id), 170] : [-2000, 0];
        app.graph.add(Object.assign(LiteGraph.createNode(class_type), { id, pos }));
    }
    for (const node of app.graph.nodes) {
        const values = { ...prompt[node.id].inputs, control_after_generate: "fixed" };
        for (const [name, link] of Object.entries(values).filter(([, value]) => Array.isArray(value))) {
            if (!app.graph.getNodeById(link[0]).connect(link[1], node, name)) throw Error(`${name} refused ${link}`);
            delete values[name];
        }
        for (const widget of node.widgets ?? []) if (widget.name in values) widget.value = values[widget.name];
    }
    app.canvas.ds.reset();
    app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
    app.canvas.draw(true, true);
}"""
_IS_WHOLE = """text => {
    const node = app.graph.nodes.find(({ widgets }) => widgets?.some(({ element }) => element?.contains(text)));
    const [left, top, , height] = node.boundingRect; // as last drawn
    const bottom = text.closest(".lg-node")?.getBoundingClientRect().bottom
        ?? app.canvasPosToClientPos([left, top + height])[1];
    const isUncut = text.offsetHeight > 0 && text.offsetHeight <= text.parentElement.clientHeight;
    return isUncut && text.getBoundingClientRect().bottom <= bottom;
}"""
_POINT_AT = """([id, name]) => {
    app.canvas.draw(true, true);
    const node = app.graph.getNodeById(id);
    const widget = node.widgets?.find((each) => each.name === name);
    const inside = (y) => [node.pos[0] + node.size[0] / 2, node.pos[1] + y];
    const point = !name ? inside(-15) : widget ? inside(widget.y + 10) : node.getInputPos(node.findInputSlot(name));
    return app.canvasPosToClientPos(point);
}"""


def _unavailable(reason):
    (pytest.fail if os.environ.get("ANVIL_REQUIRE_BROWSER") else pytest.skip)(reason)


def _find_browser():
    names = [os.environ["ANVIL_BROWSER"]] if os.environ.get("ANVIL_BROWSER") else _BROWSERS
    for name in names:
        if path := shutil.which(os.path.expandvars(name)):
            return path
    return _unavailable(f"found none of {', '.join(names)}: install Chromium, or set ANVIL_BROWSER to its path")


@contextlib.contextmanager
def open_comfyui(base):
    """Playwright keeps an event loop in this thread, so Server.run() cannot be used meanwhile."""
    executable = _find_browser()
    try:
        import comfyui_frontend_package  # noqa: F401
        from playwright.sync_api import expect, sync_playwright
    except ImportError as error:
        _unavailable(f"needs `python -m pip install {error.name.partition('.')[0]}`")
    (base / "user" / "default").mkdir(parents=True, exist_ok=True)
    (base / "user" / "default" / "comfy.settings.json").write_text(json.dumps(_SETTINGS))
    with running_server(base, ["--cpu"]) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900}, locale="en-US", reduced_motion="reduce")
        page.set_default_timeout(_PATIENCE_MS)
        expect.set_options(timeout=_PATIENCE_MS)
        try:
            yield Editor(page, server, expect)
        finally:
            browser.close()


class Editor:
    """One browser tab. Graphs are set up through the front end's API; what a test is about, with the mouse."""

    def __init__(self, page, server, expect):
        self.page, self.server, self.expect = page, server, expect
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("console", lambda line: _CAUGHT.match(line.text) and self.errors.append(line.text))
        page.goto(f"http://{server._address}")
        self._wait_until_open()

    def _wait_until_open(self):
        # The last thing that it does at the start is to open a workflow.
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow", polling=250)
        self.page.locator("#splash-loader").wait_for(state="hidden")
        assert not self.errors

    def reload(self):
        self.page.wait_for_timeout(1000)  # for the front end to store the open workflow
        self.page.reload()
        self._wait_until_open()

    def tab(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def switch_to(self, tab):
        self.page.locator(".workflow-tab").get_by_text(tab, exact=True).click()
        self.page.mouse.move(700, 600)  # or the tab's preview would cover the Run button

    def open_file(self, workflow, name):
        self.page.evaluate("([data, name]) => app.loadGraphData(data, true, true, name)", [workflow, name])

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def use_nodes_2(self, enabled):
        """Nodes 2.0 draws nodes as page elements instead of on the canvas."""
        self.page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", enabled)

    def open(self, prompt, *in_view):
        """Open an API prompt in a new tab, with the named nodes side by side and the others off the screen."""
        self.page.evaluate(_OPEN, [json.loads(json.dumps(prompt)), in_view])

    def saved(self):
        return self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def queue(self):
        self.page.get_by_test_id("queue-button").click()

    def wait_until_idle(self):
        while any(self.server.request("/queue").values()):
            self.page.wait_for_timeout(100)

    def point_at(self, node, input_name=None):
        """Where on the screen an input is, or else the node's title."""
        return self.page.evaluate(_POINT_AT, [node, input_name])

    def choose(self, node, input_name, value):
        self.page.mouse.click(*self.point_at(node, input_name))
        self.page.locator(".litecontextmenu").get_by_text(value, exact=True).click()

    def set(self, node, input_name, value):
        self.page.evaluate(
            """([id, name, value]) => {
                const widget = app.graph.getNodeById(id).widgets.find((each) => each.name === name);
                widget.value = value;
                widget.callback?.(value);
                app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
            }""",
            [node, input_name, value],
        )

    def shown(self, selector):
        return self.page.locator(selector).filter(visible=True)

    def expect_whole(self, selector):
        """That the node has grown until all of a panel's text can be read."""
        self.page.wait_for_function(_IS_WHOLE, arg=self.shown(selector).element_handle())
