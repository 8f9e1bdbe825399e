"""Plays a recorded half-duplex or chat scenario (SPEC 11.1) and compares what was recorded."""

import json
from contextlib import aclosing

import torch
from safetensors.torch import load_file

from duplex_model.messages import Message, Picture
from duplex_model.minicpmo import Chat, ChatSettings
from duplex_model.minicpmo.settings import AnswerSettings
from duplex_model.minicpmo.turns.half_duplex import HalfDuplex
from tests.model.minicpmo.duplex.scenarios import FP32_TOLERANCE, audio, relative_error
from tests.paths import VECTORS

TURN_NAMES = ["half_duplex", "half_duplex_streamed", "chat", "chat_server"]
GREEDY = {"decode_mode": "greedy", "tts_temperature": 0, "seed": 0}


def part(given):
    if "image" in given:
        return Picture((VECTORS / given["image"]).read_bytes())
    return given["text"] if "text" in given else audio(given["audio"])


class ChatOfTheOfficialServer(Chat):
    """It closes the last message twice, which we do not."""

    def _open_answer(self, builder, *, spoken):
        builder.close_message()
        super()._open_answer(builder, spoken=spoken)


class TurnComparison:
    def __init__(self, name, model, tolerance=FP32_TOLERANCE):
        self.name, self.model, self.tolerance = name, model, tolerance
        self.vector = json.loads((VECTORS / f"{name}.json").read_text())
        self.steps = self.vector["steps"]
        self.recorded = load_file(VECTORS / self.vector["tensors"])

    async def run(self, after_unit=lambda index: None):
        await (self._chat if self.name.startswith("chat") else self._half_duplex)(after_unit)
        after_unit(1)
        assert not self.recorded, "a recorded tensor was not compared"

    def chat(self, kind=Chat):
        first, options = self.steps[0], self.steps[0]["options"] | self.steps[-1]["options"]
        messages = [Message(each["role"], list(map(part, each["content"]))) for each in first["messages"]]
        chosen = {"max_turn_tokens": options["max_new_tokens"], "max_slice_nums": options["max_slice_nums"]}
        return kind(self.model, messages, ChatSettings(generate_audio=True, **GREEDY, **chosen))

    async def _chat(self, after_unit):
        *_, last = self.steps
        if last["op"] == "chat":
            piece = await (chat := self.chat()).whole()
            assert len(piece.audio) == last["waveform_samples"]
            assert (len(chat._tokens), chat.usage.output_text_tokens + 1) == tuple(last["usage"].values())
        else:
            chat = self.chat(ChatOfTheOfficialServer)
            self._check_pieces([piece async for piece in chat.stream()], last)
        generator = chat._generator
        assert chat._tokens + generator.tokens == [token for step in self.steps for token in step["fed"]]
        self._check_answer(generator, last)
        if len(self.steps) > 1:  # the reference stops between the messages and the opening, and we do not
            del self.recorded["s00.hidden"], self.recorded["s00.first_logits"]
        trace = dict(generator.job.trace)
        for index in range(len(self.steps)):
            self._check_tensors(index, trace)

    async def _half_duplex(self, after_unit):
        call, snapshot = HalfDuplex(self.model, AnswerSettings(**GREEDY)), None
        try:
            for index, step in enumerate(self.steps):
                options = step.get("options", {})
                if step["op"] == "restore":
                    call.restore(snapshot)
                elif step["op"] == "prefill":
                    await self._prefill(call, *step["messages"], options["stream_input"])
                else:
                    snapshot = call.state.fork() if options.get("enable_speculative_snapshot") else snapshot
                    await self._generate(call, step)
                if "abandon_after_outputs" not in step:
                    assert len(call.state.context.pages) == step["cache_len"], (self.name, index)
                    assert len(call.state.audio.pages) == step["encoder_cache_len"], (self.name, index)
                self._check_tensors(index, call.job.trace, partly="abandon_after_outputs" in step)
                after_unit(index)
        finally:
            call.close()
            if snapshot:
                snapshot.clear()

    async def _prefill(self, call, message, streamed):
        parts = list(map(part, message["content"]))
        parts = [await self.model.frame(each.data) if isinstance(each, Picture) else each for each in parts]
        if message["role"] == "system":
            await call.prepare(parts, self.model.default_voice)
        else:
            await (call.prefill_second(*parts) if streamed else call.prefill(parts))

    async def _generate(self, call, step):
        speech, options, pieces = call._speech, step["options"], []
        call._settings = AnswerSettings(**GREEDY, max_turn_tokens=options["max_new_tokens"])
        call._speech = speech if options["generate_audio"] else None
        async with aclosing(call.generate()) as answer:
            async for piece in answer:
                pieces.append(piece)
                if len(pieces) == step.get("abandon_after_outputs"):
                    break
        call._speech = speech
        self._check_pieces(pieces, step)
        self._check_answer(call.generator, step)

    def _check_pieces(self, pieces, step):
        """We leave control tokens out of the text."""
        said = [None if piece.audio is None else len(piece.audio) for piece in pieces]
        assert said == [output.get("samples") for output in step["outputs"]], self.name
        for piece, output in zip(pieces, step["outputs"], strict=True):
            for name in ("turn_eos", "chunk_eos", "chunk_tts_eos", "listen"):
                output["text"] = output["text"].replace(f"<|{name}|>", "")
            assert piece.text == output["text"], self.name

    def _check_answer(self, generator, step):
        assert generator.picks == step["picked"], self.name
        if generator.speech:
            eos = self.model.config.tts.audio_tokens - 1
            codes = [code for group in step["tts"] for code in group["picked"] if code != eos]
            ours = generator.speech.codes
            assert (ours[: len(codes)] if "abandon_after_outputs" in step else ours) == codes, self.name

    def _check_tensors(self, index, trace, partly=False):
        prefix = f"s{index:02}."
        for key in [key for key in self.recorded if key.startswith(prefix)]:
            name, recorded = key.removeprefix(prefix), self.recorded.pop(key)
            for ours, theirs in self._pairs(name, trace, recorded):
                error = relative_error(ours[: len(theirs)] if partly else ours, theirs)
                assert error <= self.tolerance, f"{self.name}, {key}: {error:.1e}"

    def _pairs(self, name, trace, recorded):
        kind, _, number = name.partition(".")
        if kind in ("mel", "encoder_out"):  # of several clips, the reference keeps the padding too
            clips = [clip.T if kind == "mel" else clip for clip in (recorded if recorded.ndim == 3 else [recorded])]
            padded = recorded.ndim == 3
            return [
                (ours, theirs[: len(ours)] if padded else theirs)
                for ours, theirs in zip(trace[kind], clips, strict=True)
            ]
        if kind == "first_logits" and kind not in trace:  # we compute logits only where a token is picked
            return [(self.model.runtime.llm._model.head(trace["hidden"][0])[0], recorded)]
        if kind == "pixels_every17":
            return []  # test_vectors compares a frame's pixels, and `vpm` depends on these
        ours = {
            "tts_condition": lambda: trace[kind][int(number)],
            "vpm_every16": lambda: trace["vpm"][int(number)][::16],
            "vision_embeds": lambda: torch.stack(trace["vision_embeds"]),
            "vision_embeds_every8": lambda: torch.stack(trace["vision_embeds"])[:, ::8],
        }.get(kind, lambda: torch.cat(trace[kind]))
        return [(ours(), recorded)]
