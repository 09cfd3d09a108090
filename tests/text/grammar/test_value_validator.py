import json
import random

from headrace.text.grammar.value_validator import LARK_KEYWORD, find_violation


def test_a_grammar_judges_alike_however_much_text_it_has_seen():
    schema, rng = json.dumps({LARK_KEYWORD: "start: /[ab]*a[ab]{24}/"}), random.Random(0)
    for _ in range(60):  # nearly each letter is a new state of the lexer
        text = "".join(rng.choices("ab", k=5000))
        assert bool(find_violation(schema, json.dumps(text))) == (text[-25] == "b")
