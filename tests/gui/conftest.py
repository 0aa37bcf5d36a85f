import pytest
from qtpy.QtCore import Qt, QThreadPool
from qtpy.QtWidgets import QAbstractButton, QLineEdit


class User:
    """Does to a real viewer what a person would."""

    def __init__(self, viewer, qtbot):
        self.viewer, self.qtbot, self.docks = viewer, qtbot, []

    def open(self, name="Deconvolve"):
        self.docks.append(self.viewer.window.add_plugin_dock_widget("napari-delad", name)[1])
        return self.docks[-1]

    def click(self, dock, text):
        (button,) = (b for b in dock.native.findChildren(QAbstractButton) if b.text() == text)
        assert button.isEnabled(), f"{text} is disabled"
        spot = button.rect().center()
        spot.setX(8)
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton, pos=spot)

    def choose(self, menu, text):
        assert menu.native.findText(text) >= 0
        menu.native.setCurrentText(text)

    def type(self, dock, setting, text):
        box = dock.native.findChild(QLineEdit, setting)
        box.clear()
        self.qtbot.keyClicks(box, text)

    def wait(self, until):
        self.qtbot.waitUntil(lambda: bool(until()), timeout=90_000)

    def finish(self, lane):
        self.qtbot.wait(20)
        self.wait(lambda: not lane.busy)

    def run(self, dock):
        self.click(dock, "Run")
        self.finish(dock.runs.lane)
        return dock.runs.results.estimate.layer


@pytest.fixture
def user(make_napari_viewer, qtbot):
    from npe2 import PluginManager

    if "napari-delad" not in PluginManager.instance():
        PluginManager.instance().register("napari-delad")
    user = User(make_napari_viewer(show=True), qtbot)
    yield user
    for dock in user.docks:
        dock.shut()
    user.wait(lambda: QThreadPool.globalInstance().activeThreadCount() == 0)
    qtbot.wait(20)
