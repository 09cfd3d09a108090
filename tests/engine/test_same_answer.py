"""A request's tokens and logprobs do not depend on anything else that the engine is doing."""

import pytest

from tests.support.models import save_tiny
from tests.support.same_answer import check_same_answers


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_any_load_and_settings_give_the_solo_answer(tmp_path, family):
    seen = check_same_answers(save_tiny(tmp_path, family), seeds=range(60))
    assert seen["preemptions"] > 10
    assert seen["cached_tokens"] > 1000
