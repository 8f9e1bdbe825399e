"""Turns messages into a chat model's tokens, by its own template, and its tokens back into text."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from duplex_model.cascade.llm import ChatError, Message
from duplex_model.cascade.llm.embedded.checkpoint import read_json, unsupported
from duplex_model.cascade.llm.embedded.decoder import common_length
from duplex_model.tokenising import RememberedCounts, token_ids

_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "template.json"
# The tokenizer looks for control tokens first and normalises afterwards. A control string in a message gets this
# character put inside it, so that it is not found, and the normaliser takes it out again, so that no text changes.
_BREAK = "\0"


def convert_template(source: Path, target: Path) -> None:
    tokenizer, settings = read_json(source / "tokenizer.json"), read_json(source / "tokenizer_config.json")
    separate = source / "chat_template.jinja"
    template = separate.read_text(encoding="utf-8") if separate.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise unsupported("it has no chat template, so it is probably not an instruction-tuned model")

    remove_break = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    normalizers = [remove_break, tokenizer["normalizer"]] if tokenizer.get("normalizer") else [remove_break]
    tokenizer |= {"normalizer": {"type": "Sequence", "normalizers": normalizers}, "truncation": None, "padding": None}
    for token in tokenizer["added_tokens"]:
        token["normalized"] = False
    (target / _TOKENIZER_FILE).write_text(json.dumps(tokenizer))

    named = {key: settings.get(key) or "" for key in ("bos_token", "eos_token")}
    named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
    stops = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    for path in (source / "config.json", source / "generation_config.json"):
        if path.exists() and (ids := read_json(path).get("eos_token_id")) is not None:
            stops.update(ids if isinstance(ids, list) else [ids])
    (target / _TEMPLATE_FILE).write_text(json.dumps({"template": template, "named": named, "stops": sorted(stops)}))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment
        from tokenizers import Tokenizer

        settings = read_json(folder / _TEMPLATE_FILE)
        self.stops = frozenset[int](settings["stops"])  # any control token ends a reply: none can be spoken
        self._tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER_FILE))
        controls = [re.escape(token.content) for token in self._tokenizer.get_added_tokens_decoder().values()]
        self._control_start = re.compile(f"(?={'|'.join(controls) or '(?!)'}).", re.DOTALL)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # A fixed date keeps the start of every request the same.
        names = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, "enable_thinking": False}
        self._count = RememberedCounts(lambda text: len(self.encode(self._as_text(text))))
        self._takes_notes = True
        try:
            self._template = sandbox.from_string(settings["template"], settings["named"] | names)
            short = [Message("system", "a"), Message("user", "a")]
            long = [*short, Message("assistant", "a"), Message("user", "a")]
            short_tokens, long_tokens = len(self.request(short)), len(self.request(long))
        except (TemplateError, ChatError) as error:
            raise unsupported(f"its chat template fails on a short conversation ({error})") from None
        try:
            self._takes_notes = len(self.request([*long[:-1], Message("tool", "a"), long[-1]])) > long_tokens
        except ChatError:
            self._takes_notes = False
        # Each keeps the token of its "a", as room for text that merges differently beside the template's.
        self._turn_tokens = (long_tokens - short_tokens + 1) // 2
        self._system_tokens = short_tokens - self._turn_tokens + 1  # with any preamble, and the reply's opening

    def count(self, message: Message) -> int:
        share = self._system_tokens if message.role == "system" else self._turn_tokens
        return share + self._count(message.text)

    def request(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of the messages, followed by the start of the reply.

        A note is a `tool` message that answers no call. If the template refuses or drops those, it joins the prompt.
        """
        notes = [each for each in messages if each.role == "tool" and not each.call]
        if notes and not self._takes_notes:
            first, *rest = (each for each in messages if each not in notes)
            messages = [first._replace(text=" ".join(each.text for each in (first, *notes))), *rest]
        turns = [{"role": each.role, "content": self._as_text(each.text)} for each in messages]
        try:
            return self.encode(self._template.render(messages=turns, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and can raise anything
            raise ChatError(f"The chat model's template refused the conversation: {error}") from None

    def before_user(self, messages: Sequence[Message]) -> list[int]:
        """The prefix shared by all requests in which a user message follows these."""
        first, second = (self.request([*messages, Message("user", text)]) for text in "A7")
        return first[: common_length(first, second)]

    def encode(self, text: str) -> list[int]:
        return token_ids(self._tokenizer, text)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _as_text(self, text: str) -> str:
        text = text.replace(_BREAK, "").encode(errors="replace").decode()  # JSON can carry lone surrogates
        return self._control_start.sub(lambda match: match[0] + _BREAK, text)
