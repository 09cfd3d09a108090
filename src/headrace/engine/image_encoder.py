"""Runs the vision tower between the decoder's steps, one tile at a time.

A tile never shares a batch, so its embeddings depend on nothing else. Its pass stops whenever its
time is up, and goes on after the decoder's next step.
"""

import time
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from headrace.backends.backend import TOWER, Backend, ForwardBatch
from headrace.backends.spans import Span, flatten
from headrace.contract.images import ImageSpan, Tile
from headrace.contract.prompt import Prompt
from headrace.engine.images.embeddings import EmbeddingCache
from headrace.engine.images.plan import TowerPlan
from headrace.engine.images.prompt_images import PromptImages
from headrace.engine.sequence import Sequence


class _Job(NamedTuple):
    sequence: Sequence
    image: ImageSpan
    key: bytes
    stages: Iterator[None]


class ImageEncoder:
    def __init__(self, plan: TowerPlan, backend: Backend) -> None:
        self._tower, self._pass, self._backend = plan.tower, plan.model_pass, backend
        self._cache = EmbeddingCache(plan.cache_bytes)
        self._loaded = False
        self._job: _Job | None = None
        self._blank_batch = lru_cache(1)(self._batch_without_pixels)

    def images_of(self, prompt: Prompt) -> PromptImages:
        tower = self._tower
        return PromptImages(
            prompt, self._cache, tower.bidirectional, bool(tower.mrope_section), tower.row_token_id
        )

    def forget(self, key_prefix: bytes) -> None:
        self._cache.forget(lambda key: key.startswith(key_prefix))

    def work(self, sequence: Sequence, image: ImageSpan, seconds: float) -> bool:
        """Work on this image, or on one that is under way. Returns whether that is now done."""
        assert sequence.images
        deadline, key = time.perf_counter() + seconds, sequence.images.key(image)
        job, self._job = self._job, None  # so that one that raises is dropped
        if job and job.key == key:
            job = job._replace(sequence=sequence, image=image)
        elif not job or job.sequence.finished:
            job = _Job(sequence, image, key, self.stages(image.tile))
        for _ in job.stages:
            if time.perf_counter() >= deadline:
                self._job = job
                return False
        embeddings = np.stack([self._backend.output(name) for name in self._tower.output_names])
        self._cache.put(job.key, embeddings, embeddings.nbytes)
        if job.sequence.images and job.sequence.slot is not None:
            job.sequence.images.held[job.image.start] = embeddings
        return True

    def stages(self, tile: Tile) -> Iterator[None]:
        """The tower's pass over a tile. Only one may be under way."""
        if not self._loaded:
            self._backend.load({TOWER: self._pass})
            self._loaded = True
        batch = self._blank_batch(tile.rows, tile.columns)
        batch = batch._replace(inputs=(self._tower.pixel_rows(tile), *batch.inputs))
        return self._backend.forward_in_stages(batch, TOWER)

    def _batch_without_pixels(self, rows: int, columns: int) -> ForwardBatch:
        tower, group = self._tower, self._tower.group_side**2
        count, pages = rows * columns * group, array("i", range(self._pass.capacity.pages))
        span = Span(array("i", [0]) * count, 0, count, pages, range(group - 1, count, group))
        batch = flatten([span])
        return batch._replace(
            rope_positions=np.zeros(count, np.int32),
            rope_offsets=tower.patch_places(rows, columns),
            last_visible=np.full(count, count - 1, np.int32),
            input_rows=batch.positions,
            inputs=(tower.position_rows(rows, columns),),
        )
