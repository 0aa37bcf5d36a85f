import pytest
from qtpy.QtGui import QColor

from napari_delad.gui.run_plots import LossPlot
from napari_delad.gui.widgets import ORANGE


@pytest.fixture
def plot(qtbot):
    qtbot.addWidget(plot := LossPlot())
    plot.setFixedWidth(120)
    return plot


@pytest.mark.parametrize("losses", [(9, 3, 1), (5,), (2, 2), (1, 0, -4), (3, float("nan"), 1)])
def test_any_losses_leave_a_mark_below_the_legend(plot, losses):
    plot.extend([("Solving", step, loss) for step, loss in enumerate(losses, 1)])
    picture = plot.grab().toImage()
    rows = range(picture.height() // 3, picture.height())
    colours = (picture.pixelColor(x, y) for x in range(picture.width()) for y in rows)
    assert QColor(ORANGE) in colours


def test_only_a_phase_whose_loss_falls_is_shown_and_exported(plot):
    plot.extend([("Rising", step, loss) for step, loss in enumerate((7.1, 6.3, 6.7, 6.8), 1)])
    plot.extend([("Richardson-Lucy", 5, 3.0), ("Richardson-Lucy", 7, 1.2)])
    assert plot.columns() == {
        "phase": ["Richardson-Lucy"] * 2,
        "quantity": ["residual / noise"] * 2,
        "step": [5, 7],
        "value": [3.0, 1.2],
    }


def test_going_back_leaves_the_curve_where_it_is(plot):
    plot.extend([("Solving", 1, 9), ("Solving", 3, 1)])
    middles = []
    for step in (8, 1):
        plot.mark(step)
        middles.append(plot.grab().toImage().copy(20, 30, 80, 40))
    assert middles[0] == middles[1]
