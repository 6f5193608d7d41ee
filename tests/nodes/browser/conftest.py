"""One server and one tab for the package. They close with it, as Playwright's event loop would block other tests.

pytest may read this file before ComfyUI can be imported, so the fixtures import what needs it.
"""

import pytest


@pytest.fixture(scope="package")
def tab(comfyui, tmp_path_factory):
    from .page import open_with_files

    with open_with_files(tmp_path_factory.mktemp("browser")) as editor:
        yield editor


@pytest.fixture
def editor(tab, tmp_path):
    yield tab
    tab.page.screenshot(path=tmp_path / "page.png")
    print(f"The page: {tmp_path / 'page.png'}\n{tab.server.log()[-3000:]}")
    tab.page.keyboard.press("Escape")
    tab.wait_until_idle()
    tab.use_nodes_2(False)
    errors, tab.errors = tab.errors, []
    assert not errors


@pytest.fixture(scope="package")
def manifest(tab):
    """Of a real export, which the server has as real.bundle."""
    from .page import install_engine

    return install_engine(tab)
