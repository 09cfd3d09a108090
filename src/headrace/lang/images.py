"""An image in a program. It is read when the expression is built, so later changes do not count."""

from functools import cached_property
from typing import Any

from headrace.media.parts import ImagePart
from headrace.media.sources import naming

_NAME = "image()"
_PUBLIC_HOSTS = ["*"]  # a URL often comes from a user or a dataset


class Image:
    def __init__(self, source: Any) -> None:
        from headrace.media.encode import load_file  # imports Pillow

        self.file = load_file(source, _NAME, _PUBLIC_HOSTS)

    @cached_property
    def url(self) -> str:
        """The file as it is, for an engine."""
        from headrace.media.encode import data_url

        return data_url(self.file)

    @cached_property
    def portable_url(self) -> str:
        """For a hosted API, which may not turn a photo upright."""
        from headrace.media.encode import data_url, portable

        with naming(ImagePart(None, _NAME)):
            return data_url(portable(self.file))

    def __repr__(self) -> str:
        return f"image({len(self.file)} bytes)"
