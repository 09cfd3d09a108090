import json
from itertools import product

from headrace.server.handling.replies import frame


def test_an_event_is_ascii_and_keeps_its_text():
    for characters in product('"\\u\n\x7fé\u2028🙂', repeat=4):
        content = {"text": "".join(characters), "é": 1}
        assert json.loads(frame(content).decode("ascii").removeprefix("data: ")) == content
