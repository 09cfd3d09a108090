import re
from pathlib import Path

import headrace


def test_the_manuals_code_runs(smollm, monkeypatch, capsys):
    monkeypatch.setattr(headrace, "LLM", lambda _: smollm)
    manual = (Path(__file__).parents[2] / "docs" / "programs.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert re.search(r"(?s)Urgent: (yes|no).*\['Paris', '.*Rome'\]", capsys.readouterr().out)
