"""The input audio buffer, and the items and transcripts of the caller's turns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from duplex_model.engine import INPUT_RATE, Audio, Backchannel, EndOfTurn, Input, Transcript
from duplex_model.history import Item, turn_item
from duplex_server.events import Audience, AudioLost, BufferedAudio, Silence, Speech
from duplex_server.media.audio_codecs import Format, Resampler
from duplex_server.protocols.openai.items import Items, WireItem, wire_item
from duplex_server.protocols.openai.outbox import Outbox
from duplex_server.protocols.openai.session import SessionConfig
from duplex_server.protocols.validation import RefusedError

BUFFER_S = 300

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


@dataclass
class _Turn:
    wire: WireItem
    began_s: float
    ended_s: float | None = None
    words: str = ""


class InputAudioBuffer:
    def __init__(self, outbox: Outbox, items: Items, session: SessionConfig) -> None:
        self._outbox, self._items, self._session = outbox, items, session
        self._resampler = Resampler(session.input_format.rate, INPUT_RATE)
        self._buffer = bytearray()  # undecoded, since a later `session.update` may name its format
        self._sent_s = 0.0
        self._committed_s = 0.0  # the end of the latest turn
        self._settled_s = 0.0  # the client has committed or cleared the audio up to here
        self._turns: dict[str, _Turn] = {}  # that may yet get words, by the history's ids
        self._turn_at_s = 0.0  # where the latest turn stands in the history
        self._open: _Turn | None = None

    @property
    def buffered_s(self) -> float:
        return len(self._buffer) / self._session.input_format.bytes_per_s

    @property
    def interrupting(self) -> bool:
        """Whether the client has had a `speech_started` for which it should stop its player."""
        return self._open is not None and self._session.rules.interrupts

    def configure(self, session: SessionConfig) -> None:
        if session.input_format.rate != self._session.input_format.rate:
            self._resampler = Resampler(session.input_format.rate, INPUT_RATE)
        self._session = session
        if not session.rules.detects:
            self.close_turn()

    def append(self, data: bytes) -> list[BufferedAudio]:
        """Returns the audio if it has to wait for a commit."""
        audio_format, is_manual = self._session.input_format, not self._session.rules.detects
        if is_manual and self.buffered_s + len(data) / audio_format.bytes_per_s > BUFFER_S:
            problem = f"The audio would take the buffer over the limit of {BUFFER_S} s. Commit or clear it first."
            raise RefusedError("input_audio_buffer_full", problem, "audio")
        start = len(self._buffer) - len(self._buffer) % audio_format.sample_bytes
        self._buffer += data
        if not is_manual:
            return []
        end = len(self._buffer) - len(self._buffer) % audio_format.sample_bytes
        return [BufferedAudio(audio_format.decode(bytes(self._buffer[start:end])), audio_format.rate)]

    def release(self) -> Iterable[Input]:
        """Returns the buffered audio, unless it has to wait for a commit."""
        return self._drain_buffer() if self._session.rules.detects else ()

    def commit(self) -> Iterable[Input]:
        if not self._buffer and not self._open and self._sent_s <= self._committed_s:
            raise RefusedError("input_audio_buffer_commit_empty", "There is no audio to commit.")
        audio = self._drain_buffer()
        if self._open:
            self.close_turn()
        else:
            turn = self._start_turn(self._committed_s)
            self._items.history.append(turn.wire.item)
            self._announce(turn, self._sent_s)
        self._settled_s = self._sent_s
        return chain(audio, [EndOfTurn()])

    def clear(self) -> list[Input]:
        self._buffer.clear()
        if turn := self._open:
            self._stop(turn, self._sent_s)
            self._items.history.remove(turn.wire.item.id)
        self._outbox.add("input_audio_buffer.cleared")
        released = self._sent_s > self._committed_s
        self._settled_s = self._committed_s = self._sent_s
        return [Backchannel()] if released else []

    def on_lost(self, *, can_forget: bool) -> list[AudioLost]:
        """A client that commits its own turns decides what becomes of one with a gap. A transcript keeps its words."""
        if not self._session.rules.detects or self._session.only_transcribes:
            return []
        if self._open and can_forget:
            self.clear()
        self._sent_s += AudioLost.PAUSE_S
        return [AudioLost()]

    def add_item(self, wire: WireItem, data: bytes) -> Iterator[Input]:
        """Makes a whole turn of an item that has its own audio."""
        if self._open:
            self.close_turn()
            yield EndOfTurn()
        turn = self._start_turn(self._sent_s, wire)
        audio = self._convert(data)
        turn.ended_s = self._settled_s = self._committed_s = self._sent_s
        yield from chain(audio, [EndOfTurn()])

    def on_speech(self, speech: Speech) -> None:
        if not speech.started:
            self.close_turn(speech.at_s)
        elif self._session.rules.detects and not self._open and not self._is_settled(speech.at_s):
            self._open = self._start_turn(speech.at_s)
            at_ms = round(1000 * speech.at_s)
            self._outbox.add("input_audio_buffer.speech_started", audio_start_ms=at_ms, item_id=self._open.wire.id)

    def on_silence(self, silence: Silence) -> None:
        """OpenAI commits the silence as an item. Ours has no words, so the model does not read it."""
        if self._session.idle_ms:
            history = self._items.history
            history.append(item := Item(history.new_id()))
            turn = _Turn(_spoken_item(item), silence.began_s)
            span = {"audio_start_ms": round(1000 * silence.began_s), "audio_end_ms": round(1000 * silence.ended_s)}
            self._outbox.add("input_audio_buffer.timeout_triggered", **span, item_id=turn.wire.id)
            self._announce(turn, silence.ended_s)

    def close_turn(self, at_s: float | None = None) -> None:
        """The open turn's item goes before any that have come since the caller began to speak."""
        if turn := self._open:
            at_s = max(turn.began_s, self._sent_s if at_s is None else at_s)
            self._stop(turn, at_s)
            history, item = self._items.history, turn.wire.item
            history.insert(item, history.last_before_turn(item.at_s))
            self._announce(turn, at_s)

    def on_transcript(self, transcript: Transcript) -> None:
        item_id, words = turn_item(transcript), transcript.text
        turn, item = self._turns.get(item_id), self._items.history.find(item_id)
        if item and not self._items.of(item_id):  # the engine heard a turn that the detector did not
            self._announce(turn := _Turn(_spoken_item(item), item.at_s), transcript.heard_s)
        if not turn or not (item or turn is self._open):  # the client has deleted it
            return
        if transcript.last:
            self._turns.pop(item_id, None)
            if turn is self._open:
                self.close_turn(transcript.heard_s)
        piece = f" {words}" if turn.words and words else words
        turn.words += piece
        content = turn.wire.body["content"]
        index = next(index for index, part in enumerate(content) if part["type"] == "input_audio")
        content[index]["transcript"] = turn.words
        to: Audience = "all" if self._session.transcription else "sideband"
        where = {"item_id": turn.wire.id, "content_index": index}
        if piece:
            self._outbox.add(f"{_TRANSCRIPTION}.delta", to, **where, delta=piece)
        if transcript.last:
            usage = {"type": "duration", "seconds": round(max(0.0, (turn.ended_s or 0) - turn.began_s), 3)}
            self._outbox.add(f"{_TRANSCRIPTION}.completed", to, **where, transcript=turn.words, usage=usage)

    def _is_settled(self, at_s: float) -> bool:
        """Whether the client has committed or cleared the audio at this time, and has sent none since."""
        return at_s < self._settled_s == self._sent_s

    def _start_turn(self, began_s: float, wire: WireItem | None = None) -> _Turn:
        history = self._items.history
        self._turn_at_s = max(history.now_s, self._turn_at_s + 1 / INPUT_RATE)  # one message may hold two turns
        turn = _Turn(wire or _spoken_item(Item(history.new_id(), at_s=self._turn_at_s)), began_s)
        history.start_turn(turn.wire.item)
        self._turns = {item.id: self._turns[item.id] for item in history if item.id in self._turns}
        self._turns[turn.wire.item.id] = turn
        return turn

    def _stop(self, turn: _Turn, at_s: float) -> None:
        self._open = None
        self._outbox.add("input_audio_buffer.speech_stopped", audio_end_ms=round(1000 * at_s), item_id=turn.wire.id)

    def _announce(self, turn: _Turn, ended_s: float) -> None:
        turn.ended_s, self._committed_s = ended_s, max(ended_s, self._committed_s)
        previous_id = self._items.previous_id(turn.wire)
        self._outbox.add("input_audio_buffer.committed", previous_item_id=previous_id, item_id=turn.wire.id)
        self._items.announce(turn.wire)
        self._items.send_event("done", turn.wire)

    def _drain_buffer(self) -> Iterator[Audio]:
        whole = len(self._buffer) - len(self._buffer) % self._session.input_format.sample_bytes
        data, self._buffer = self._buffer, self._buffer[whole:]
        return self._convert(memoryview(data)[:whole])

    def _convert(self, data: bytes | memoryview) -> Iterator[Audio]:
        audio_format = self._session.input_format
        count = len(data) // audio_format.sample_bytes
        self._sent_s += count / audio_format.rate
        return _decode_by_second(memoryview(data)[: count * audio_format.sample_bytes], audio_format, self._resampler)


def _spoken_item(item: Item) -> WireItem:
    return wire_item(item, "message", role="user", content=[{"type": "input_audio", "transcript": None}])


def _decode_by_second(data: memoryview, audio_format: Format, resampler: Resampler) -> Iterator[Audio]:
    """Decodes lazily, a second at a time, so that a long recording does not stall the event loop."""
    for start in range(0, len(data), audio_format.bytes_per_s):
        samples = resampler.feed(audio_format.decode(bytes(data[start : start + audio_format.bytes_per_s])))
        if len(samples):
            yield Audio(samples)
