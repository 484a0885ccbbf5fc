from xml.etree import ElementTree

from benchmarks.chart import CHART, TABLE, Row, draw, measured_rows

PAGE = """Words.

| Model | Case | Unit | Speed ratio | Target | Run |
| --- | --- | --- | --: | --: | --- |
| m | restart | s | | 4x | |
| | prefill | ms | **0.5x**¹ | 1x | A |

| Another | table |
"""


def test_only_measured_rows_are_drawn_each_under_its_model():
    assert measured_rows(PAGE) == [Row("m", "prefill: ms", "0.5x", "1x")]


def test_the_chart_is_that_of_the_current_table():
    current = draw(measured_rows(TABLE.read_text()))
    assert CHART.read_text() == current, "Run python -m benchmarks.chart"


def test_a_losing_row_stays_between_its_label_and_the_edge():
    rows = [Row("m", "long: ms per step, beside 31", "0.1x", "1.15x"), Row("m", "s", "9x", "")]
    chart = ElementTree.fromstring(draw(rows))
    [label] = (each for each in chart if each.text == rows[0].label)
    _, losing, winning = (each.attrib for each in chart if each.tag.endswith("rect"))
    assert int(losing["x"]) > int(label.get("x")) + 6 * len(rows[0].label)
    assert int(losing["x"]) + int(losing["width"]) == int(winning["x"])
    assert int(winning["x"]) + int(winning["width"]) < int(chart.get("width"))
    assert losing["fill"] != winning["fill"]
