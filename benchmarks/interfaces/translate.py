"""Writes a chat completion's body in the other HTTP protocols. Each gives (path, body)."""

import json

from benchmarks.features import protocols


def sampling(body):
    return {name: body[name] for name in ("max_tokens", "temperature", "ignore_eos")}


def parts(message):
    """Its text, and its images' URLs."""
    if isinstance(content := message["content"], str):
        return content, []
    return content[-1]["text"], [part["image_url"]["url"] for part in content[:-1]]


def _translated(protocol, body, **fields):
    values = sampling(body) | {"tools": [tool["function"] for tool in body.get("tools", ())]}
    path, translated = protocol("", values)
    if "tool_choice" not in body:
        translated.pop("tool_choice", None)
    return path, translated | {"model": body.get("model")} | fields


def responses(body):
    return _translated(protocols.responses, body, input=[*map(_item, body["messages"])])


def _item(message):
    text, images = parts(message)
    match message:
        case {"tool_calls": [call]}:
            return {"type": "function_call", "call_id": call["id"], **call["function"]}
        case {"tool_call_id": id}:
            return {"type": "function_call_output", "call_id": id, "output": text}
    content = [{"type": "input_image", "image_url": url} for url in images]
    return message | {"content": [*content, {"type": "input_text", "text": text}]}


def messages(body):
    turns = [*map(_turn, body["messages"])]
    return _translated(protocols.messages, body, messages=turns, thinking={"type": "adaptive"})


def _turn(message):
    text, images = parts(message)
    match message:
        case {"tool_calls": [{"id": id, "function": {"name": name, "arguments": arguments}}]}:
            use = {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
            return {"role": "assistant", "content": [use]}
        case {"tool_call_id": id}:
            result = {"type": "tool_result", "tool_use_id": id, "content": text}
            return {"role": "user", "content": [result]}
    source = {"type": "base64", "media_type": "image/jpeg"}
    blocks = [{"type": "image", "source": source | {"data": url.split(",")[1]}} for url in images]
    return message | {"content": [*blocks, {"type": "text", "text": text}]}


# These take the conversation as `prompt`, in the model's chat template. They have no tools.


def completions(body, prompt):
    return protocols.completions(prompt, sampling(body) | {"model": body.get("model")})


def triton(body, prompt):
    path, translated = protocols.triton(prompt, sampling(body))
    return path.replace("ensemble", body.get("model", "ensemble")), translated


def sglang(body, prompt):
    path, translated = protocols.sglang(prompt, sampling(body))
    return path, translated | {"image_data": images(body) or None, "lora_path": body.get("model")}


def images(body):
    return [url for message in body["messages"] for url in parts(message)[1]]


def streamed(path, body):
    return path + "_stream" * path.startswith("/v2/models/"), body | {"stream": True}
