"""A tool-using loop: the model picks an operation and its operands, and Python does the sum.

python examples/tool_loop.py [MODEL]
"""

import asyncio
import operator
import sys

import headrace.lang as sgl
from headrace import LLM

TOOLS = {"add": operator.add, "multiply": operator.mul}
MOST_CALLS = 4
SHOTS = """Question: What is 12 plus 30?
Action: add 12 30
Result: 42
Action: answer 42

Question: What is 14 times 5?
Action: multiply 14 5
Result: 70
Action: answer 70

"""


@sgl.function
async def solve(s, question):
    s += SHOTS + f"Question: {question}\n"
    for _ in range(MOST_CALLS):
        s += "Action: " + sgl.select("action", [*TOOLS, "answer"]) + " " + sgl.gen_int("first")
        action, first = await s.aget("action"), int(await s.aget("first"))
        if action == "answer":
            return first
        s += " " + sgl.gen_int("second")
        s += f"\nResult: {TOOLS[action](first, int(await s.aget('second')))}\n"
    return None


def main(backend):
    questions = [("What is 137 times 29?",), ("What is 4096 plus 517?",)]
    states = asyncio.run(solve.arun_batch(questions, backend=backend, temperature=0))
    for (question,), state in zip(questions, states, strict=True):
        print(question, state.ret_value)


if __name__ == "__main__":
    main(LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
