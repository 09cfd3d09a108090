"""Text on either side of the engine: tokenizers, templates, grammars and output parsers."""
