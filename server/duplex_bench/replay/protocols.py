"""A recording's entries as a client's messages, and the server's messages as entries, in each protocol.

The client answers the `greeting` event with `start_message`, and the server answers that with the `ready` event.
"""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from urllib.parse import parse_qsl, urlencode

import numpy as np

from duplex_bench.client.address import Address
from duplex_bench.errors import BenchError
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_model.history import call_item, reply_item
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.wire_json import base64_text
from duplex_server.recording.layout import Entry
from duplex_server.recording.reader import Recording

_RESAMPLER_DELAY_SAMPLES = 24  # the server's, which the recorded audio has had once already


def _answer(reply: int | None, text: str = "", *, end_of_turn: bool = False) -> Entry:
    return {"type": "answer", "reply": reply, "text": text, "end_of_turn": end_of_turn, "status_only": False}


def _images(recording: Recording, entry: Entry) -> list[str]:
    return [base64_text(image) for image in map(recording.attachment, entry["images"]) if image]


def _tool_choice(entry: Entry) -> str:
    if not entry.get("must_call"):
        return "auto" if entry["tools"] else "none"
    return "required" if len(entry["tools"]) > 1 else str(entry["tools"][0]["name"])


class OpenBMB:
    greeting, ready = "session.queue_done", "session.created"

    def __init__(self, recording: Recording, start: Entry) -> None:
        self._recording, self._mode = recording, start["mode"]
        self._heard_s = 0
        extensions = {"playback": start["playback"], "transcripts": recording.header["engine"]["transcripts"]}
        payload = {"system_prompt": start["system_prompt"], "config": start["settings"], "tools": start["tools"]}
        payload |= {"extensions": extensions} | ({"voice": None} if start["voice"] is None else {})
        for field, span in (("ref_audio_base64", start["voice"]), ("tts_ref_audio_base64", start["speech_voice"])):
            if isinstance(span, list):
                if (clip := recording.attachment(span)) is None:
                    raise BenchError("The recording's voice clip is damaged, so the call cannot be placed again.")
                payload[field] = base64_text(clip)
        opening = takewhile(lambda entry: entry["type"] in ("start", "warning", "place", "note"), recording.entries)
        if history := [{"role": note["role"], "content": note["text"]} for note in opening if note["type"] == "note"]:
            payload["history"] = history
        self.start_message = {"type": "session.init", "payload": payload}

    def url(self, address: Address) -> str:
        return address.realtime_url(self._mode == "video", self._mode == "half_duplex")

    def audio(self, samples: Samples, heard_samples: int) -> Entry:
        return self._input(audio=base64_text(samples.astype("<f4").tobytes()), input_id=str(heard_samples))

    def request(self, entry: Entry) -> Entry | None:
        match entry["type"]:
            case "frames" if images := _images(self._recording, entry):
                return self._input(video_frames=images, max_slice_nums=entry["max_slices"])
            case "interrupt":
                return self._input(force_listen=True)
            case "text":
                return {"type": "input.standalone", "contents": [{"kind": "text", "text": entry["text"]}]}
            case "respond":
                return {"type": "response.create", "instructions": entry["instructions"]}
            case "played" | "cancel":
                kind = "playback.ack" if entry["type"] == "played" else "response.cancel"
                played_ms = None if entry["played_s"] is None else 1000 * entry["played_s"]
                return {"type": kind, "reply": entry["reply"], "played_ms": played_ms}
            case "pause":
                return {"type": "session.pause" if entry["paused"] else "session.unpause"}
        return None

    def results(self, call_id: str, note: Entry, *requests: Entry) -> list[Entry | None]:
        """Here a result asks for its reply itself."""
        contents = [{"kind": "text", "text": note["text"]}]
        return [{"type": "input.tool_result", "tool_call_id": call_id, "contents": contents}]

    def read(self, event: Entry) -> Iterator[Entry]:
        match event["type"]:
            case "response.output.delta":
                if event["response_id"] and ("text" in event or "audio" in event):
                    reply, ends = int(event["response_id"].rpartition("-")[2]), event["kind"] == "listen"
                    yield _answer(reply, event.get("text", ""), end_of_turn=ends)
                if event.get("unit_done"):  # its id is that of the message with the unit's last sample
                    self._heard_s += int(event.get("input_id", 0)) // INPUT_RATE > self._heard_s
                    yield {"type": "unit", "heard_s": self._heard_s}
            case "input.transcript":
                yield {"type": "transcript", "turn": event["item_id"], "text": event["text"]}
            case "response.tool_call":
                yield {"type": "tool_calls", "calls": [event | {"id": event["tool_call_id"]}]}
            case "response.truncated":
                yield {"type": "heard", "reply": event["reply"], "text": event["text"]}
            case "session.warning":
                yield {"type": "warning", "message": event["message"]}

    def _input(self, **fields: object) -> Entry:
        return {"type": "input.append", "input": fields}


class OpenAI:
    greeting, ready = "session.created", "session.updated"

    def __init__(self, recording: Recording, start: Entry) -> None:
        import soxr

        self._recording, self._settings = recording, start["settings"]
        recorded = np.concatenate([np.zeros(0, np.float32), *map(recording.samples, recording.of("audio"))])
        recorded = np.pad(recorded, (0, _RESAMPLER_DELAY_SAMPLES))[_RESAMPLER_DELAY_SAMPLES:]
        self._audio = soxr.resample(recorded, INPUT_RATE, OUTPUT_RATE)  # whole, or a commit would miss its last samples
        self._replies = 0
        self._ids: dict[str, str] = {}  # the replay's id for each recorded item
        self._turns = iter([entry.get("item", "") for entry in recording.of("transcript") if entry["last"]])
        self._calls = iter([call_item(call["id"]) for entry in recording.of("tool_calls") for call in entry["calls"]])
        placed = [(entry["item"], entry["after"]) for entry in recording.of("place")]
        self._inserted = {item: after for (last, _), (item, after) in pairwise(placed) if after != last}
        audio: Entry = {
            "input": {"transcription": {} if recording.header["engine"]["transcripts"] else None},
            "output": {"voice": start["voice_name"]},
        }
        spoken = self._settings.get("generate_audio") is not False
        self.start_message = self._instruct(start, audio=audio, output_modalities=["audio" if spoken else "text"])

    def url(self, address: Address) -> str:
        query = {name: value for name, value in self._settings.items() if value is not None}
        query |= dict(parse_qsl(address.query)) | {"model": "replay"}
        query.pop("mode", None)  # it would name the other protocol
        return f"{address.realtime_url(False).partition('?')[0]}?{urlencode(query)}"

    def audio(self, samples: Samples, heard_samples: int) -> Entry:
        first, end = (count * OUTPUT_RATE // INPUT_RATE for count in (heard_samples - len(samples), heard_samples))
        return {"type": "input_audio_buffer.append", "audio": base64_text(encode_pcm16(self._audio[first:end]))}

    def request(self, entry: Entry) -> Entry | None:
        match entry["type"]:
            case "frames" if images := _images(self._recording, entry):
                parts = [{"type": "input_image", "image_url": f"data:image/*;base64,{image}"} for image in images]
                return self._item(type="message", role="user", content=parts)
            case "note" if call := entry["call"]:
                if entry["role"] == "tool":
                    return self.results(call["id"], entry)[0]
                fields = {"call_id": call["id"], "name": call["name"], "arguments": call["arguments"]}
                return self._note(entry, type="function_call", **fields)
            case "remove" if entry["item"] in self._ids and not entry["forgotten"]:
                return {"type": "conversation.item.delete", "item_id": self._ids.pop(entry["item"])}
            case "note":
                part = {"type": "output_text" if entry["role"] == "assistant" else "input_text", "text": entry["text"]}
                return self._note(entry, type="message", role=entry["role"], content=[part])
            case "respond":
                choice = {} if entry.get("tools") is None else {"tool_choice": _tool_choice(entry)}
                return {"type": "response.create", "response": {"instructions": entry["instructions"], **choice}}
            case "end_of_turn":
                return {"type": "input_audio_buffer.commit"}
            case "aside":
                return {"type": "input_audio_buffer.clear"}
            case "cancel":
                return {"type": "response.cancel"}
            case "truncate" if item_id := self._ids.get(reply_item(entry["reply"])):
                where = {"item_id": item_id, "audio_end_ms": round(1000 * entry["played_s"])}
                return {"type": "conversation.item.truncate", "content_index": 0, **where}
            case "instruct":
                return self._instruct(entry, tool_choice=_tool_choice(entry) if entry["tools"] else "auto")
            case "turn_rules":
                rules = {"create_response": entry["answers"], "interrupt_response": entry["interrupts"]}
                detection = rules | {"type": "server_vad", "silence_duration_ms": entry["end_ms"]}
                if eagerness := entry.get("eagerness"):
                    detection |= {"type": "semantic_vad", "eagerness": eagerness}
                heard = {"turn_detection": detection if entry["detects"] else None}
                return {"type": "session.update", "session": {"audio": {"input": heard}}}
        return None

    def results(self, call_id: str, note: Entry, *requests: Entry) -> list[Entry | None]:
        result = self._note(note, type="function_call_output", call_id=call_id, output=note["text"])
        return [result, *map(self.request, requests)]

    def read(self, event: Entry) -> Iterator[Entry]:
        match event["type"]:
            case "response.output_item.added" if event["item"]["type"] == "message":
                self._replies += 1
                self._ids[reply_item(self._replies)] = event["item"]["id"]
                yield _answer(self._replies)
            case "response.output_audio_transcript.delta" | "response.output_text.delta":
                yield _answer(self._replies, event["delta"])
            case "response.output_item.done" if event["item"]["type"] == "message":
                yield _answer(self._replies, end_of_turn=True)
            case "conversation.item.input_audio_transcription.completed":
                self._ids[next(self._turns, "")] = event["item_id"]
                yield {"type": "transcript", "turn": event["item_id"], "text": event["transcript"]}
            case "response.function_call_arguments.done":
                self._ids[next(self._calls, "")] = event["item_id"]
                yield {"type": "tool_calls", "calls": [event | {"id": event["call_id"]}]}
            case "session.warning":
                yield {"type": "warning", "message": event["message"]}

    def _item(self, **item: object) -> Entry:
        return {"type": "conversation.item.create", "item": item}

    def _note(self, entry: Entry, **item: object) -> Entry:
        """An item under its recorded id, in its recorded place."""
        if not (own_id := entry.get("item")):
            return self._item(**item)
        self._ids[own_id], after = own_id, self._inserted.get(own_id, "")
        previous = "root" if after is None else self._ids.get(after) if after else None
        return self._item(id=own_id, **item) | {"previous_item_id": previous}

    def _instruct(self, entry: Entry, **more: object) -> Entry:
        session = {"instructions": entry["system_prompt"] or "", "tools": entry["tools"], **more}
        return {"type": "session.update", "session": session}
