import warnings

from lamina.analysis.plotting import Drawable, plot_by_layer


class Plot(Drawable):
    def __init__(self, title, values):
        self.title, self.values = title, values

    def _draw_figure(self, figure):
        plot_by_layer(figure.subplots(), ["a", "b"], self.values, self.title)


def test_no_character_is_drawn_as_an_empty_box(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Plot("玻璃 काँच", [1, 2]).save(tmp_path / "plot.png")
    assert Plot("é \U000e01f0", [1, 2]).figure().axes[0].get_title() == "é \\U000e01f0"


def test_a_narrow_logarithmic_axis_has_a_readable_scale():
    axes = Plot("sizes", [0.5, 5]).figure().axes[0]
    assert sum(0.5 <= tick <= 5 for tick in axes.get_yticks()) >= 3
