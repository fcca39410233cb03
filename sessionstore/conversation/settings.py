"""What a chat template is told beside the messages and the tools."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sessionstore.errors import InvalidInput

_OURS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Settings:
    now: datetime.datetime = field(default_factory=datetime.datetime.now)
    thinking: bool | None = None
    others: Mapping[str, Any] = field(default_factory=dict)
    """A request's own variables."""

    def __post_init__(self) -> None:
        for name in self.others.keys() & _OURS:
            raise InvalidInput(f"chat_template_kwargs cannot set {name!r}, which the request itself gives")

    @property
    def variables(self) -> dict[str, Any]:
        """Without the first, Llama 3.1's template says that it is July 2024."""
        dates = {"date_string": self.now.strftime("%d %b %Y"), "datetime": self.now.strftime("%b %d %Y")}
        switches = () if self.thinking is None else ("enable_thinking", "thinking")  # Qwen and GLM; DeepSeek
        return {**dates, **self.others, **dict.fromkeys(switches, self.thinking)}
