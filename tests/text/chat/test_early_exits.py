import pytest
from jinja2 import Environment

from headrace.text.chat.template import ChatTemplate

FIND = "{{ i }}{% if i == 2 %}{% set ns.found = true %}{% endif %}"
ALL_STEPS = 6


@pytest.mark.parametrize(
    ("rest_of_loop", "steps"),
    [
        ("{% if not ns.found %}FIND{% endif %}", 4),
        ("{% if ns.found %}{% elif i < 5 %}FIND{% else %}!{% endif %}", 4),
        ("{% if not ns.found %}FIND{% else %}!{% endif %}", ALL_STEPS),
        ("{% if not ns.found %}FIND{% elif i == 5 %}!{% endif %}", ALL_STEPS),
        ("{% if ns.found %}!{% else %}FIND{% endif %}", ALL_STEPS),
        ("{% if not ns.found %}FIND{% endif %}!", ALL_STEPS),
        ("{% if not ns.found %}FIND{% endif %}{% else %}!", ALL_STEPS),
        ("{% if not loop.first %}FIND{% endif %}", ALL_STEPS),
        ("{% if i.real %}{% else %}FIND{% endif %}", ALL_STEPS),
    ],
)
def test_a_loop_ends_early_only_if_its_text_stays_the_same(rest_of_loop, steps):
    source = "{% set ns = namespace(found=false) %}{% for i in range(6) %}"
    source += rest_of_loop.replace("FIND", FIND) + "{% endfor %}."
    taken = []

    def counted_range(stop):
        return (taken.append(i) or i for i in range(stop))

    text = ChatTemplate(source).render([], {"range": counted_range})
    assert text == Environment().from_string(source).render()
    assert len(taken) == steps
