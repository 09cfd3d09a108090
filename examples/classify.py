"""Few-shot classification. The examples are computed once, and each ticket costs one pass.

python examples/classify.py [MODEL]
"""

import sys

import headrace.lang as sgl
from headrace import LLM

TEAMS = ["billing", "shipping", "technical"]
SHOTS = [
    ("I was charged twice this month.", "billing"),
    ("My parcel has not arrived.", "shipping"),
    ("The app crashes when I open it.", "technical"),
    ("The courier left the box at the wrong house.", "shipping"),
    ("Please send me a copy of my invoice.", "billing"),
    ("I get an error message when I log in.", "technical"),
]
TICKETS = [
    "There is a charge on my card that I did not expect.",
    "The delivery is three days late.",
    "The website shows an error and crashes.",
]


@sgl.function
def route(s, ticket):
    s += "Each ticket goes to one team: billing, shipping or technical.\n\n"
    for text, team in SHOTS:
        s += f"Ticket: {text}\nTeam: {team}\n\n"
    s += f"Ticket: {ticket}\nTeam: " + sgl.select("team", TEAMS)


def main(backend):
    states = route.run_batch([{"ticket": ticket} for ticket in TICKETS], backend=backend)
    for ticket, state in zip(TICKETS, states, strict=True):
        print(f"{state['team']:10} {ticket}")


if __name__ == "__main__":
    main(LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
