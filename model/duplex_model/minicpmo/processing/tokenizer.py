"""The tokenizer and its control tokens. Text never becomes a control token, whatever it spells."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.files import RESTORE_FILES, read_json
from duplex_model.tokenising import may_fit, token_ids, too_long

AUDIO, IMAGE = -1, -2
"""Placeholders for an embedding in a list of tokens."""

# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


class Vocabulary:
    def __init__(self, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
        """Takes the contents of `tokenizer.json` and `tokenizer_config.json`."""
        added = tokenizer["added_tokens"]
        ids: dict[str, int] = {token["content"]: token["id"] for token in added}
        self._plain = Tokenizer.from_str(json.dumps(tokenizer | {"added_tokens": []}))
        self._added_bytes = {token["id"]: b"" if token["special"] else token["content"].encode() for token in added}

        self.im_start, self.im_end = ids["<|im_start|>"], ids["<|im_end|>"]
        self.audio_start, self.audio_end = ids["<|audio_start|>"], ids["<|audio_end|>"]
        self.unit_start, self.unit_end = ids["<unit>"], ids["</unit>"]
        self.image_start, self.image_end = ids["<image>"], ids["</image>"]
        self.slice_start, self.slice_end = ids["<slice>"], ids["</slice>"]
        self.listen, self.speak, self.tts_bos = ids["<|listen|>"], ids["<|speak|>"], ids["<|tts_bos|>"]
        self.turn_eos, self.chunk_eos = ids["<|turn_eos|>"], ids["<|chunk_eos|>"]
        self.terminators = frozenset({self.listen, self.chunk_eos, ids["<|chunk_tts_eos|>"]})
        self.forbidden: list[int] = [self.chunk_eos, ids["<|tts_pad|>"], *config["bad_token_ids"]]
        self.think_start, self.think_end = self.think_marks = ids["<think>"], ids["</think>"]
        self.image_id_start, self.image_id_end = ids["<image_id>"], ids["</image_id>"]
        self.call_marks = ids["<tool_call>"], ids["</tool_call>"]
        self.result_marks = ids["<tool_response>"], ids["</tool_response>"]
        self.tts_eos = ids["<|tts_eos|>"]
        self.message_ends = self.im_end, ids["<|endoftext|>"]
        self.answer_ends = [self.tts_eos, self.im_end, *self._whole_tokens(["</s>"])]
        self.unspeakable: list[int] = [*config["bad_token_ids"], ids["<unk>"], *self._whole_tokens(":#@*()[]&/$")]
        extra = config.get("extra_special_tokens") or config["additional_special_tokens"]  # transformers 5 renamed it
        controls = (*extra, "<|endoftext|>")
        self.not_words = frozenset({self.im_start, self.im_end, self.turn_eos, *(ids[name] for name in controls)})
        self.last_token: int = max(*ids.values(), *self._plain.get_vocab().values())
        self._names = {token: name for name, token in ids.items()}

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary":
        try:
            return cls(read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json"))
        except KeyError as error:
            raise StartupError(f"The tokenizer in {folder} has no {error}.", RESTORE_FILES) from None

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadInputError("The text is not valid Unicode: it has a lone surrogate.") from None
        return token_ids(self._plain, text)

    def encode_within(self, text: str, limit: int, what: str) -> list[int]:
        """Refuses more than `limit` tokens, without spending time on a text that is far too long."""
        if not may_fit(text, limit) or len(tokens := self.encode(text)) > limit:
            raise too_long(what, limit)
        return tokens

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        """The UTF-8 of `tokens` without the special ones. It may start or end inside a character."""
        return b"".join(map(self._bytes, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        return self.to_bytes(tokens).decode(errors="replace")

    def name(self, token: int) -> str:
        """Any token, readably and on one line."""
        return self._names.get(token) or repr(self.decode([token]))

    def _whole_tokens(self, names: Iterable[str]) -> list[int]:
        return [token for name in names if (token := self._plain.token_to_id(name)) is not None]

    def _bytes(self, token: int) -> bytes:
        if token in self._added_bytes:
            return bytes(self._added_bytes[token])
        return bytes(BYTE_OF[letter] for letter in self._plain.id_to_token(token) or "")
