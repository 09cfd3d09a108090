"""Small chat templates that write tools and thinking as well-known model families do."""

from tests.support.scripted import byte_tokenizer

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


def _template(call, opening=""):
    turns = _TURNS.replace("CALL", call).replace("OPENING", opening)
    return "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + turns


def hermes(opens_thinking=False):
    """As Qwen3: thinking that `enable_thinking=False` skips, and tags that are ordinary tokens."""
    opening = (
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
        + ("{% else %}<think>\n" if opens_thinking else "")
        + "{% endif %}"
    )
    template = _template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", opening)
    return byte_tokenizer(template, words=["<think>", "</think>", "<tool_call>", "</tool_call>"])


def function_tags():
    """As Qwen3.5: a tag for each argument, with strings unquoted."""
    call = (
        "<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    )
    return byte_tokenizer(_template(call), words=["<tool_call>", "</tool_call>"])


def phi4():
    """Tools are text in the system message, and earlier calls are not written at all."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|im_end|>{% endfor %}"
    )
    return byte_tokenizer(template, special=["<|tool_call|>", "<|/tool_call|>"])


def llama3():
    call = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    return byte_tokenizer(_template(call, "<|start_header_id|>"), special=["<|python_tag|>"])


def mistral():
    call = "[TOOL_CALLS] [{{ c.function | tojson }}]"
    return byte_tokenizer(_template(call), special=["[TOOL_CALLS]"])


def mistral_args():
    call = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    return byte_tokenizer(_template(call), special=["[TOOL_CALLS]", "[ARGS]"])


def tool(name, parameters=None, **extra):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **extra}}
