"""The OpenBMB protocol's input in JSON: sound, frames and typed text."""

from collections.abc import Iterator

from duplex_model.engine import Audio, Frames, Interrupt, Notice, Text
from duplex_server import limits
from duplex_server.errors import MalformedError
from duplex_server.events import Request
from duplex_server.protocols.decoding import NOT_FINITE, Float32Stream, base64_bytes
from duplex_server.protocols.openbmb.options import unknown_fields

_INPUT_FIELDS = {"audio", "video_frames", "force_listen", "max_slice_nums", "hints", "input_id"}


class JsonMedia:
    def __init__(self) -> None:
        self._audio = Float32Stream()
        self._warned_of_fields = False

    def decode(self, fields: object) -> Iterator[Request]:
        """A bad field costs only itself, since losing the audio beside it would shift the call's clock."""
        if not isinstance(fields, dict):
            raise MalformedError("invalid_field", "input must be an object.")
        if not self._warned_of_fields and not fields.keys() <= _INPUT_FIELDS:
            self._warned_of_fields = True
            yield unknown_fields("input", [name for name in fields if name not in _INPUT_FIELDS])
        if isinstance(hints := fields.get("hints"), dict):
            fields = {name: hints.get(name) for name in ("force_listen", "max_slice_nums")} | fields

        force_listen = fields.get("force_listen")
        if force_listen not in (None, True, False):
            yield Notice("invalid_field", "input.force_listen must be true or false.")
        elif force_listen:
            yield Interrupt()

        if fields.get("video_frames") not in (None, []):
            try:
                yield _frames(fields["video_frames"], fields.get("max_slice_nums"))
            except MalformedError as error:
                yield error.notice

        input_id = fields.get("input_id")
        if input_id is not None and not (isinstance(input_id, str) and len(input_id) <= limits.NAME_CHARACTERS):
            input_id = None
            yield Notice(
                "invalid_field",
                f"input.input_id must be a string of at most {limits.NAME_CHARACTERS} characters.",
            )

        if fields.get("audio") is not None:
            samples, finite = self._audio.feed(base64_bytes(fields["audio"], "input.audio"))
            if not finite:
                yield NOT_FINITE
            if len(samples):
                yield Audio(samples, input_id)


def read_text(contents: object) -> Text:
    parts = contents if isinstance(contents, list) else []
    texts = [part.get("text") if isinstance(part, dict) and part.get("kind") == "text" else None for part in parts]
    text = "\n".join(text for text in texts if isinstance(text, str))
    if not text.strip() or not all(isinstance(text, str) for text in texts):
        raise MalformedError("invalid_field", 'contents must be a list of {"kind": "text", "text": ...}, not blank.')
    if len(text) > limits.TEXT_CHARACTERS:
        raise MalformedError("bad_text", f"The text is over the limit of {limits.TEXT_CHARACTERS} characters.")
    return Text(text)


def _frames(encoded: object, slices: object) -> Frames:
    if not isinstance(encoded, list):
        raise MalformedError("invalid_field", "input.video_frames must be a list.")
    if len(encoded) > limits.FRAMES_PER_MESSAGE:
        raise MalformedError(
            "too_many_frames",
            f"{len(encoded)} frames are over the limit of {limits.FRAMES_PER_MESSAGE} in a message.",
        )
    images = tuple(base64_bytes(frame, "A frame of input.video_frames") for frame in encoded)
    if slices is None:
        return Frames(images)
    if isinstance(slices, list) and len(slices) == len(images):
        return Frames(images, tuple(map(_slice_limit, slices)))
    return Frames(images, _slice_limit(slices))


def _slice_limit(value: object) -> int:
    if type(value) is not int or not 1 <= value <= limits.SLICES_PER_FRAME:
        raise MalformedError(
            "invalid_field",
            f"input.max_slice_nums must be a whole number from 1 to {limits.SLICES_PER_FRAME}, "
            "or a list with one for each frame.",
        )
    return value
