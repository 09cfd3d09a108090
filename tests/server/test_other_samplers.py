"""Samplers that headrace lacks are refused when they are on, and accepted when they are off."""

import pytest

from headrace.contract.sampling import Sampling

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
ROUTES = {
    "/v1/chat/completions": lambda fields: CHAT | fields,
    "/v1/completions": lambda fields: {"prompt": "Hi"} | fields,
    "/v1/responses": lambda fields: {"input": "Hi"} | fields,
    "/v1/messages": lambda fields: CHAT | fields,
    "/generate": lambda fields: {"text": "Hi", "sampling_params": fields},
    "/v2/models/ensemble/generate": lambda fields: {"text_input": "Hi", "max_tokens": 4} | fields,
}
ALL_OFF = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"), 0),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "skew"), 0),
    **dict.fromkeys(("typical_p", "tfs", "tfs_z", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), -1),
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "xtc_threshold": 0.1,
    "dry_base": 1.75,
    "dry_sequence_breakers": ["\n"],
    "dynatemp_range": "0.0",
    "dynatemp_exponent": 1,
    "dynamic_temperature": False,
    "do_sample": True,
    "add_bos_token": True,
    "num_ctx": 2048,
    "negative_prompt": "",
    "custom_token_bans": "",
    "typical": None,
    "ban_eos_token": False,
}
WARM = {"temperature": 0.7, "top_p": 0.9, "top_k": 40}


def post(server, fields, route="/v1/chat/completions"):
    return server.ask(route, ROUTES[route](fields))


@pytest.mark.parametrize("route", ROUTES)
def test_every_protocol_takes_samplers_that_are_off_and_refuses_one_that_is_on(
    server, route, caplog
):
    penalty = {"rep_pen": 1.2, "repeat_penalty": 1.2, "min_p": 0.1}
    assert post(server, ALL_OFF | penalty, route).status == 200
    expected = Sampling(min_p=0.1, repetition_penalty=1.2, stop_token_ids=(0,))
    assert server.engine.requests[-1].sampling == expected
    assert "unknown" not in caplog.text
    refused = post(server, ALL_OFF | {"mirostat": 2}, route)
    assert refused.status == 400
    assert "mirostat is not supported. Remove it or set it to 0" in refused.data.decode()


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("dry_multiplier", 0.8, {}),
        ("xtc_probability", "0.5", {}),
        ("typical_p", 0.9, {}),
        ("tfs_z", 0.95, {}),
        ("top_n_sigma", 1.5, {}),
        ("dynatemp_range", 0.5, {}),
        ("dynamic_temperature", True, {}),
        ("mirostat", "on", {}),
        ("do_sample", False, {}),
        ("n_probs", 5, {}),
        ("format", "json", {}),
        ("repeat_last_n", 64, {"repeat_penalty": 1.1}),
        ("repetition_penalty_range", 1024, {"presence_penalty": 0.5}),
        ("temperature_last", True, WARM),
        ("samplers", "edskypmxt", WARM),
        ("samplers", ["temperature", "top_p"], WARM),
        ("samplers", "temperature;top_p;top_k", WARM),
        ("sampler_order", [6, 0, 1, 3, 4, 2, 5], WARM),
        ("options", {"top_k": 2}, WARM),
    ],
)
def test_a_field_that_would_change_the_reply_is_refused_by_name(server, name, value, others):
    refused = post(server, {name: value} | others)
    assert (refused.status, refused.json["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"repeat_last_n": 64, "repeat_penalty": 1}, {}),
        ({"repeat_last_n": -1, "repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_last_n": 0, "repeat_penalty": 1.1, "presence_penalty": 1}, {}),
        ({"do_sample": False, "temperature": 0}, {"temperature": 0}),
        ({"temperature_last": True, "temperature": 2, "top_k": 3}, {"temperature": 2, "top_k": 3}),
        ({"samplers": "edskypmxt", "top_p": 0.5}, {"top_p": 0.5}),
        ({"samplers": ["dry", "top_k", "temperature", "top_p"]} | WARM, WARM),
        ({"sampler_priority": "temperature\ntop_k\ntop_p", "temperature_last": False} | WARM, WARM),
        ({"options": WARM | {"mirostat": 0, "num_ctx": 8192}, "top_p": None, "top_k": 40}, WARM),
    ],
)
def test_a_field_that_asks_for_what_headrace_does_is_honoured(server, fields, sampling):
    assert post(server, fields).status == 200
    assert server.engine.requests[-1].sampling == Sampling(**sampling, stop_token_ids=(0,))


def test_ollamas_options_are_checked_like_other_fields(server):
    assert post(server, {"options": {"num_predict": 3}}, "/v1/completions").status == 200
    assert server.engine.requests[-1].max_tokens == 3
    assert post(server, {"options": {"mirostat": 1}}).json["error"]["param"] == "mirostat"
