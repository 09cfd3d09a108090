"""Finds the tokens before which a prompt can be cut into parts that tokenize as the whole does.

`tokenizers` first splits a text at its added tokens, and then handles each part by itself.
"""

import re
from collections.abc import Collection

from tokenizers import AddedToken


def turn_marker_pattern(added: Collection[AddedToken], templates: str) -> re.Pattern[str]:
    """Matches each added token that the chat templates write, if a cut before it is safe."""
    # A token that reaches over the cut would have to hold the marker's first character.
    inner = {character for token in added for character in token.content[1:]}
    # These depend on the text before them. A longer token wins over a marker that it starts with.
    irregular = [t.content for t in added if t.lstrip or t.single_word or t.normalized]
    markers = [
        text
        for text in (token.content for token in added)
        if text.startswith(("<", "["))  # which an earlier token neither strips nor takes for a word
        and text in templates
        and text[0] not in inner
        and not any(other.startswith(text) for other in irregular)
    ]
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
