"""Ends a template's loop as soon as the rest of it could do nothing.

Plain Jinja has no `break`, so a template that searches the messages sets a flag, and runs on to
their end. Gemma 4's does that twice for each message, which takes quadratic time.
"""

from jinja2 import nodes


def add_early_exits(template: nodes.Template) -> nodes.Template:
    """Edits loops over a `range` whose whole body is skipped while a flag is set."""
    for loop in template.find_all(nodes.For):
        match loop:
            case nodes.For(
                target=nodes.Name(name=index),
                iter=nodes.Call(node=nodes.Name(name="range")),
                body=[nodes.If() as branch],
                else_=[],
                test=None,
            ):
                _add_break(branch, changing=(index, "loop"))
    return template


def _add_break(branch: nodes.If, changing: tuple[str, ...]) -> None:
    """An iteration that does nothing leaves the flag as it is, so all later ones do nothing."""
    match branch:
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=name)), body=[]):
            skipped = branch.body
        case nodes.If(
            test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))), elif_=[], else_=[]
        ):
            skipped = branch.else_
        case _:
            return
    if name not in changing:
        skipped.append(nodes.Break(lineno=branch.lineno))
