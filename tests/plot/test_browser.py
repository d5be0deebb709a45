"""The interactive plot in Chromium, driven by mouse and keyboard."""

import csv
import io

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

from lowdim import plot
from lowdim.io import Table, get_embedding_writer
from lowdim.plot.colors import PALETTE, SEQUENTIAL_COLORMAP

GRID = np.array([(x, y) for x in range(6) for y in range(5)], float)
COLUMNS = {
    "id": np.array([f"{row:03}" for row in range(30)]),
    "side": np.where(GRID[:, 0] < 2, "Left", "Right"),
    "height": GRID[:, 1] + 0.5,
}
TRUST = GRID[:, 0] / 10
SPECIAL_STRINGS = [
    "</script><script>window.ran = 1</script>",
    "<!--<script>",
    '<img src=x onerror="window.ran = 1">',
    "<b>bold</b> &amp; $title ${script} %{x}",
    "=1+1",
    " @SUM(A1)",
    "+/-",
    'a "b", c\nd',
    "žluť 猫 \u2028 🙂",
    "__proto__",
]


class PlotPage:
    """A page object. Pixel coordinates of `points` are valid in the initial view."""

    def __init__(self, page, points):
        self.page, self.points = page, points
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_selector("#plot[aria-busy=false]")

    def convert_to_pixels(self, point):
        box = self.page.locator("#plot").bounding_box()
        size = np.array([box["width"], box["height"]])
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        scale = (size / (1.08 * (high - low))).min()
        return size / 2 + (np.asarray(point) - (low + high) / 2) * scale * [1, -1]

    def take_screenshot(self):
        self.wait_until_idle()
        return imread(io.BytesIO(self.page.screenshot()))[..., :3]

    def read_point_colors(self):
        x, y = self.convert_to_pixels(self.points).astype(int).T
        return self.take_screenshot()[y, x]

    def hover(self, pixel):
        self.wait_until_idle()
        self.page.mouse.move(*pixel)
        self.page.wait_for_selector("#tooltip")
        cells = self.page.locator("#tooltip th, #tooltip td").all_text_contents()
        return dict(zip(cells[::2], cells[1::2], strict=True))

    def drag(self, pixels):
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down()
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel)
        self.page.mouse.up()

    def draw_lasso(self, corners):
        self.page.click("#lasso")
        self.wait_until_idle()
        self.drag(self.convert_to_pixels(corners))
        self.page.wait_for_selector("#clear:enabled")

    def search(self, text):
        self.page.fill("#search", text)
        self.wait_until_idle()
        return self.page.text_content("#count")

    def download_rows(self):
        with self.page.expect_download() as download:
            self.page.click("#download")
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def download_selected_indices(self):
        return [int(row["index"]) for row in self.download_rows()]


@pytest.fixture
def open_plot(browser, tmp_path):
    """Open a page offline. The test fails on any page error or request for another URL."""
    context = browser.new_context(offline=True, viewport={"width": 1000, "height": 600})
    context.set_default_timeout(240_000)
    errors = []

    def open_plot(points=GRID, columns=COLUMNS, init_script="", **options):
        path = tmp_path / "plot.html"
        path.write_text(plot.interactive(points, columns, **options), encoding="utf-8")
        page = context.new_page()
        page.add_init_script(init_script)
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on(
            "request", lambda request: request.url != path.as_uri() and errors.append(request.url)
        )
        page.goto(path.as_uri())
        return PlotPage(page, points)

    yield open_plot
    context.close()
    assert not errors


def test_color_by_category_value_and_trust(open_plot):
    plot_page = open_plot(color="side", trust=TRUST)
    assert plot_page.page.locator("#plot canvas").count()
    assert_allclose(
        plot_page.read_point_colors(), PALETTE[(GRID[:, 0] >= 2).astype(int)], atol=0.03
    )
    assert plot_page.page.locator("#legend button").all_text_contents() == ["Left10", "Right20"]
    plot_page.page.select_option("#color", label="height")
    assert_allclose(
        plot_page.read_point_colors(), SEQUENTIAL_COLORMAP(GRID[:, 1] / 4)[:, :3], atol=0.03
    )
    plot_page.page.select_option("#color", label="trust")
    assert_allclose(plot_page.read_point_colors(), SEQUENTIAL_COLORMAP(TRUST)[:, :3], atol=0.03)


def test_hover_follows_a_row_through_pan_and_zoom(open_plot):
    plot_page = open_plot(trust=TRUST)
    fields = {"index": "12", "id": "012", "side": "Right", "height": "2.5", "trust": "0.2"}
    start, shift = plot_page.convert_to_pixels(GRID[12]), np.array([50, 45])
    assert plot_page.hover(start) == fields
    plot_page.drag([start, start + shift / 2, start + shift])
    assert plot_page.hover(start + shift + 1) == fields
    get_x_range_script = "() => plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0]"
    initial_x_range = plot_page.page.evaluate(get_x_range_script)
    plot_page.page.mouse.wheel(0, -100)
    plot_page.page.wait_for_selector("#tooltip", state="hidden")
    assert plot_page.hover(start + shift) == fields
    assert plot_page.page.evaluate(get_x_range_script) < 0.95 * initial_x_range
    plot_page.page.click("#reset")
    assert plot_page.hover(start) == fields


def test_search_and_the_legend_select_rows(open_plot):
    plot_page = open_plot(color="side")
    assert plot_page.search("lEF") == "10 of 30 rows selected"
    assert_allclose(plot_page.read_point_colors()[:10], PALETTE[[0] * 10], atol=0.03)
    assert plot_page.read_point_colors()[10:].min() > 0.85
    plot_page.search("2.50")
    assert plot_page.download_selected_indices() == [2, 7, 12, 17, 22, 27]
    plot_page.page.select_option("#search-column", label="id")
    assert plot_page.search("left") == "0 of 30 rows selected"
    plot_page.search("007")
    plot_page.page.click("#selection button")
    assert "007" in plot_page.page.wait_for_selector("#tooltip").text_content()
    plot_page.page.click("#legend button:has-text('Right')")
    assert plot_page.download_selected_indices() == list(range(10, 30))
    plot_page.page.click("#clear")
    assert plot_page.download_selected_indices() == list(range(30))


@pytest.mark.parametrize("webgl", [True, False])
def test_a_lasso_downloads_the_rows_inside_it(open_plot, webgl):
    disable_webgl = "HTMLCanvasElement.prototype.getContext = () => null"
    plot_page = open_plot(init_script="" if webgl else disable_webgl)
    plot_page.draw_lasso([(0.5, 0.5), (2.5, 0.5), (2.5, 1.5), (1.5, 1.5), (1.5, 2.5), (0.5, 2.5)])
    rows = plot_page.download_rows()
    assert [row["id"] for row in rows] == ["006", "007", "011"]
    assert list(rows[1]) == ["index", "id", "side", "height", "x", "y"]
    assert list(rows[1].values()) == ["7", "007", "Left", "2.5", "1", "2"]
    plot_page.wait_until_idle()
    plot_page.drag(plot_page.convert_to_pixels([(3.5, 2.5), (4.5, 2.5), (4.5, 3.5), (3.5, 3.5)]))
    plot_page.page.wait_for_selector("#count:text-is('1 of 30 rows selected')")
    assert plot_page.download_selected_indices() == [23]


def test_markup_and_formulas_are_escaped_in_page_and_download(open_plot, tmp_path):
    columns = {name: np.roll(SPECIAL_STRINGS, j) for j, name in enumerate(SPECIAL_STRINGS)}
    plot_page = open_plot(
        GRID[:10], columns, color=SPECIAL_STRINGS[0], title="</title>" + SPECIAL_STRINGS[3]
    )
    assert (
        plot_page.page.title()
        == plot_page.page.text_content("h1")
        == "</title>" + SPECIAL_STRINGS[3]
    )
    assert plot_page.page.locator("#color option").all_text_contents()[1:] == SPECIAL_STRINGS
    legend = plot_page.page.locator("#legend span").all_text_contents()
    assert set(legend) == {text.strip() for text in SPECIAL_STRINGS}
    fields = {name: values[2] for name, values in columns.items()}
    assert plot_page.hover(plot_page.convert_to_pixels(GRID[2])) == {"index": "2", **fields}
    plot_page.search("<")
    assert plot_page.page.locator("img, #tooltip b, .entry b").count() == 0
    assert plot_page.page.evaluate("window.ran") is None

    file = io.BytesIO()
    write = get_embedding_writer(
        tmp_path / "embedding.csv", prefix="axis", source=tmp_path / "in.csv"
    )
    with pytest.warns(UserWarning, match="apostrophe"):
        write(file, GRID[:10], Table(GRID[:10], [], pa.table(columns), None, [], str))
    written = csv.DictReader(io.StringIO(file.getvalue().decode(), newline=""))
    rows = plot_page.download_rows()
    assert [list(row.items())[1:-2] for row in rows] == [list(r.items())[:-2] for r in written]
    assert rows[0]["'=1+1"] == "+/-"
    assert rows[4]["'=1+1"] == SPECIAL_STRINGS[0]
    assert rows[8]["'=1+1"] == "'=1+1"


@pytest.mark.parametrize("points", [[[7.0, 7.0]], [1.0, 2.0, 3.0], 1e12 + GRID, 1e-200 * GRID])
def test_degenerate_and_extreme_coordinates_are_drawn(open_plot, points):
    screenshot = open_plot(np.array(points), {}).take_screenshot()[:, :680]
    marker_pixel_count = np.isclose(screenshot, PALETTE[0], atol=0.03).all(axis=2).sum()
    assert 40 * len(points) < marker_pixel_count < 100 * len(points)


def test_200_000_rows_are_selectable_and_no_class_is_occluded(open_plot):
    rng = np.random.default_rng(0)
    points = rng.integers(150, size=(200_000, 2)) / 149
    labels = np.repeat(["first", "last", "rare"], [90_000, 90_000, 20_000])
    ids = np.char.mod("row %d.", np.arange(200_000))
    plot_page = open_plot(points, {"id": ids, "kind": labels}, color="kind")
    assert plot_page.page.evaluate("plot.data[1].x.length") <= 150**2
    distances, nearest = KDTree(PALETTE[:3]).query(plot_page.take_screenshot()[100:500, 150:550])
    assert np.mean(distances < 0.1) > 0.1
    assert (np.bincount(nearest[distances < 0.1]) > 0.22 * np.sum(distances < 0.1)).all()
    hovered = int(plot_page.hover(plot_page.convert_to_pixels(points[0]))["index"])
    assert_allclose(points[hovered], points[0], atol=0.01)
    assert plot_page.search("row 123456.") == "1 of 200,000 rows selected"
    plot_page.page.click("#clear")
    low, high = 30.5 / 149, 60.5 / 149
    plot_page.draw_lasso([(low, low), (high, low), (high, high), (low, high)])
    expected = np.flatnonzero(((points > low) & (points < high)).all(axis=1))
    assert_array_equal(plot_page.download_selected_indices(), expected)
