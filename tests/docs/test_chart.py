from xml.etree import ElementTree

import pytest

from benchmarks import chart

PAGE = """
| Workload | Requests |
|---|---:|
| `chat` | 32 |

| Workload | headrace | llama.cpp | OpenVINO | To the fastest peer (range) |
|---|---:|---:|---:|---:|
| `chat` | 1,500 | 250 | 500 | 3.10x (2.90-3.20) |
| `json` | 1.5 | | 2.0 | 0.75x |

| Workload | headrace | llama.cpp | OpenVINO | To the fastest peer |
|---|---:|---:|---:|---:|
| `chat` | 9 | 9 | 9 | 1.00x |
"""


def test_the_chart_and_the_readme_show_the_measured_figures():
    results, readme = chart.read_results(chart.RESULTS.read_text()), chart.README.read_text()
    assert chart.CHART.read_text() == chart.draw(results), "Run python -m benchmarks.chart"
    assert readme == chart.headline(readme, results), "Run python -m benchmarks.chart"


def test_bars_and_figures_follow_the_first_table_of_results():
    results = chart.read_results(PAGE)
    bars = ElementTree.fromstring(chart.draw(results)).findall("{*}rect")[3:]
    lengths = [float(bar.get("width")) / float(bars[2].get("width")) for bar in bars]
    assert lengths == pytest.approx([3.1, 0.5, 1, 0.75, 1], abs=0.002)
    assert chart.headline("**1x to 2x** ![old](docs/speed.svg)", results) == (
        "**0.75x to 3.10x** ![16 chats at once: 3.10x; JSON under a schema: 0.75x](docs/speed.svg)"
    )
