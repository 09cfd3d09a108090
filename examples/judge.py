"""Branch and merge: judge an essay on three counts side by side, then give it a grade.

python examples/judge.py [MODEL]
"""

import sys

import headrace.lang as sgl
from headrace import LLM

ASPECTS = ["clarity", "accuracy", "style"]
ESSAY = (
    "Rivers meander because water on the outside of a bend runs faster and wears the bank away, "
    "while slower water on the inside drops its sand. Each bend therefore grows until the river "
    "cuts across its neck and leaves an oxbow lake."
)


@sgl.function
def judge(s, essay):
    s += sgl.system(f"You are marking this essay:\n\n{essay}")
    forks = s.fork(len(ASPECTS))
    for fork, aspect in zip(forks, ASPECTS, strict=True):
        fork += sgl.user(f"Comment on the essay's {aspect}, in one sentence.")
        fork += sgl.assistant(sgl.gen("comment", max_tokens=32, stop="\n"))
    forks.join()

    notes = "\n".join(f"- {comment}" for comment in s["comment"])
    s += sgl.user(f"Your notes were:\n{notes}\nGrade the essay from A to D.")
    s += sgl.assistant("Grade: " + sgl.select("grade", ["A", "B", "C", "D"]))


def main(backend):
    state = judge.run(ESSAY, backend=backend, temperature=0)
    for aspect, comment in zip(ASPECTS, state["comment"], strict=True):
        print(f"{aspect}: {comment}")
    print("grade:", state["grade"])


if __name__ == "__main__":
    main(LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
