"""Teaches the load tester Ollama's own chat API, which streams JSON lines.

headrace perf --plugin perf_plugin.py --api ollama --url http://HOST:11434/api/chat --model NAME
"""

import json

from headrace.perf import ApiPluginBase, Arguments, register_api


@register_api("ollama")
class Ollama(ApiPluginBase):
    def build_request(self, messages: list[dict[str, str]], param: Arguments) -> dict | None:
        body = {"model": param.model, "messages": messages, "stream": param.stream}
        body["options"] = {"num_predict": param.max_tokens, "temperature": param.temperature}
        return body

    def parse_responses(self, responses: list[str], request: dict, **kwargs) -> tuple[int, int]:
        last = json.loads(responses[-1])
        return last["prompt_eval_count"], last["eval_count"]
