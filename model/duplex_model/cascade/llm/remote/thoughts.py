"""Removes a model's thoughts from its streamed text."""

import re

_NAMES = ("think", "thinking", "thought", "thoughts", "reason", "reasoning", "reflection", "analysis", "scratchpad")
_CLOSING = {f"<{name}>": f"</{name}>" for name in (*_NAMES, "inner_monologue", "seed:think")} | {
    "[think]": "[/think]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",  # Command
    "<|channel>": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_AROUND_ANSWERS = (
    *("<answer>", "</answer>", "<|begin_of_solution|>", "<|end_of_solution|>"),
    *("<|start_response|>", "<|end_response|>", "<|start|>assistant", "<|channel|>final<|message|>", "<|return|>"),
)
_TAGS = (*_CLOSING, *_CLOSING.values(), *_AROUND_ANSWERS)
_TAG = re.compile("|".join(map(re.escape, _TAGS)), re.IGNORECASE | re.ASCII)
_STARTS = {tag[:size] for tag in _TAGS for size in range(1, len(tag))}
_LONGEST = max(map(len, _TAGS))
_ENDS_THOUGHTS = set(_CLOSING.values()) - {"<|end|>"}  # which also ends Phi's answers


class ThoughtFilter:
    """Some templates end with the opening tag, so the reply has only the closing one.

    With `maybe_open`, text is held until a tag or the end of the reply shows whether it was a thought.
    """

    def __init__(self, *, maybe_open: bool = False) -> None:
        self.thought = False
        self.was_open = False  # the reply began inside a thought
        self._undecided = maybe_open
        self._closing = ""  # the tag that ends the present thought
        self._text = ""  # outside any tags, and not yet returned
        self._tail = ""  # may be the start of a tag

    def feed(self, piece: str) -> str:
        text, start = self._tail + piece, 0
        for found in _TAG.finditer(text):
            self._add(text[start : found.start()])
            self._on_tag(found[0].lower())
            start = found.end()
        places = range(max(start, len(text) - _LONGEST), len(text))
        end = next((place for place in places if text[place:].lower() in _STARTS), len(text))
        self._add(text[start:end])
        self._tail = text[end:]
        if self._undecided:
            return ""
        answer, self._text = self._text, ""
        return answer

    def thought_elsewhere(self) -> None:
        """The server sends thoughts in a field of their own, so the text does not start with one."""
        self.thought, self._undecided = True, False

    def finish(self, *, cut_short: bool) -> str:
        if self._undecided and cut_short:
            self.thought = True
            return ""
        self._add(self._tail if len(self._tail) < 2 or not cut_short else "")
        return self._text

    def _add(self, text: str) -> None:
        if not self._closing:
            self._text += text

    def _on_tag(self, tag: str) -> None:
        if self._closing:
            self._closing = "" if tag == self._closing else self._closing
        elif tag in _CLOSING:
            self._closing, self.thought = _CLOSING[tag], True
            self._undecided &= bool(self._text.strip())  # an open thought may have another inside it
        elif tag in _ENDS_THOUGHTS and (self._undecided or not self.thought):
            self._text, self.thought, self.was_open, self._undecided = "", True, True, False
