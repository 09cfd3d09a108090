import math
import random

import pytest

from headrace.contract.engine import EngineInfo, Request
from headrace.contract.prompt import Prompt
from headrace.engine.cache import Cache, Layout
from headrace.engine.constraints import DecodingConstraints
from headrace.engine.cost_model import MIN_CHUNK_TOKENS, STEP_S, DecodeTimes, StepCostModel
from headrace.engine.pages import PagePool
from headrace.engine.scheduler import Limits, Scheduler
from headrace.engine.sequence import Sequence

INFO = EngineInfo("", 10, 10000, 8, (), {}, None, "")


def chunk_sizes(cost_model):
    """Of an 8,000-token prompt that arrives beside a running stream."""
    scheduler = Scheduler(Cache(PagePool(1000), Layout(), 8, 4096), Limits(8, 4096, 8), cost_model)
    stream, prompt = (
        Sequence(request, print, DecodingConstraints(request, INFO))
        for request in (
            Request("stream", Prompt([1]), 9000),
            Request("prompt", Prompt([2] * 8000), 1),
        )
    )
    scheduler.add(stream)
    scheduler.add(prompt)
    sizes = []
    while prompt.pending:
        first, second = scheduler.plan()
        assert (first.sequence, second.sequence) == (stream, prompt)
        sizes.append((prompt.computed, second.stop))
        stream.computed, prompt.computed = first.stop, second.stop
        stream.tokens.append(1)
    return sizes


def test_chunks_shrink_with_depth_to_keep_the_step_time():
    cost_model = StepCostModel(key_cost=0.001, output_cost=0.3)
    cost_model.observe(cost=100, prompt_tokens=100, seconds=0.03)
    seconds = [cost_model.cost(start, stop, 0) * 0.0003 for start, stop in chunk_sizes(cost_model)]
    assert all(0.95 * STEP_S < s <= STEP_S for s in seconds[1:-1])


def test_slow_model_still_makes_progress():
    cost_model = StepCostModel(key_cost=0.001, output_cost=0.3, unit_s=1.0)
    assert {stop - start for start, stop in chunk_sizes(cost_model)[1:-1]} == {MIN_CHUNK_TOKENS}


def test_decode_times_find_the_time_to_read_the_weights_despite_noise_and_stalls():
    times, rng = DecodeTimes(), random.Random(0)
    for step in range(100):
        rows, noise = rng.randint(1, 9), 50 if step == 90 else rng.gauss(1, 0.02)
        times.observe(rows, math.hypot(0.14, 0.01 * rows) * noise, prefill_unit_s=0.01)
    assert times.fixed_cost == pytest.approx(14, rel=0.05)


def test_without_a_prefill_the_backends_fixed_cost_stands():
    times = DecodeTimes(fixed_cost=4)
    for _ in range(10):
        times.observe(3, 0.05, prefill_unit_s=None)
    assert (times.unit_s, times.fixed_cost) == pytest.approx((0.01, 4))


@pytest.mark.parametrize(
    ("length", "stops"),
    [(500, [500]), (512, [512]), (513, [384, 513]), (850, [384, 850])],
)
def test_a_short_tail_joins_the_chunk_before_it_if_a_step_has_room(length, stops):
    slow_experts = StepCostModel(key_cost=0.001, output_cost=0.3, unit_s=1.0, sparsity=6)
    scheduler = Scheduler(Cache(PagePool(100), Layout(), 8, 512), Limits(8, 512, 8), slow_experts)
    request = Request("prompt", Prompt([2] * length), 1)
    scheduler.add(prompt := Sequence(request, print, DecodingConstraints(request, INFO)))
    for stop in stops:
        [chunk] = scheduler.plan()
        assert chunk.stop == stop
        prompt.computed = stop
