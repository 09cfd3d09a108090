"""Reading a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from headrace.contract.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Fix it or download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Fix it or download it again.")
    return content
