"""Names for the arguments that are passed on unread."""

from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


ModelConfig = Any  # of transformers, which is no dependency of ours
