from benchmarks.chart import CHART, TABLE, Row, draw, measured_rows

PAGE = """Words.

| Model | Case | Unit | Speed ratio | Target | Run |
| --- | --- | --- | --: | --: | --- |
| m | restart | s | | 4x | |
| | prefill | ms | 0.5x | 1x | A |

| Another | table |
"""


def test_only_measured_rows_are_drawn_each_under_its_model():
    assert measured_rows(PAGE) == [Row("m", "prefill: ms", "0.5x", "1x")]


def test_the_chart_is_that_of_the_current_table():
    current = draw(measured_rows(TABLE.read_text()))
    assert CHART.read_text() == current, "Run python -m benchmarks.chart"
