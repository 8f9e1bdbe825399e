"""The call settings that all engines share, and their parsing."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from duplex_model.engine import Notice
from duplex_model.errors import BadInputError

MAX_ANSWER_TOKENS = 2048
_NAMED_SETTINGS = 8


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Parses the known names and ignores others. Values may be text, as in a URL. None means the default."""
        known = {name: value for name, value in values.items() if name in cls.model_fields and value is not None}
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            problems = (": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            raise BadInputError(f"Invalid settings. {'; '.join(problems)}.") from None


class CallSettings(Settings):
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=0, lt=2**64)
    generate_audio: bool = True
    max_turn_tokens: int | None = Field(default=None, ge=1)
    basic_window_high_tokens: int | None = Field(default=None, ge=1)

    def window_tokens(self, limit: int) -> int:
        """A call may lower the server's window and not raise it."""
        return min(self.basic_window_high_tokens or limit, limit)

    def notices(self, values: Mapping[str, object], window_limit: int) -> Iterator[Notice]:
        """Warnings about those of `values` that were ignored or lowered."""
        if unknown := [name for name in values if name not in type(self).model_fields]:
            names = ", ".join(repr(name[:64]) for name in unknown[:_NAMED_SETTINGS])
            yield Notice("unknown_setting", f"This engine has no such settings, and ignored them: {names}.")
        if (self.basic_window_high_tokens or 0) > window_limit:
            yield Notice("window_lowered", f"This server keeps at most {window_limit} tokens of context.")
