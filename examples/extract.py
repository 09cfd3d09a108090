"""JSON extraction into a pydantic class (pip install pydantic).

python examples/extract.py [MODEL]
"""

import sys

from pydantic import BaseModel

import headrace.lang as sgl
from headrace import LLM


class River(BaseModel):
    name: str
    length_km: int


@sgl.function
def extract(s, text):
    s += sgl.user(f"{text}\n\nGive the river's name and length_km as JSON.")
    s += sgl.assistant(sgl.gen("river", schema=River))


def main(backend):
    text = "The Danube runs for 2850 km, from the Black Forest to the Black Sea."
    print(repr(extract.run(text, backend=backend, temperature=0)["river"]))


if __name__ == "__main__":
    main(LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
