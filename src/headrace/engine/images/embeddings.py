"""The cache of a vision tower's outputs."""

from headrace.backends.backend import Floats
from headrace.system.sized_cache import SizedCache

Embeddings = Floats  # a tile's, as [the decoder's input, token, channel]
EmbeddingCache = SizedCache[bytes, Embeddings]  # its keys begin as those of the prefix cache do
