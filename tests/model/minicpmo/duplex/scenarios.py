"""Plays a recorded duplex scenario (SPEC 11.1) through `DuplexCapability` and compares everything recorded."""

import json
import wave
from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file

from duplex_model.minicpmo import DuplexCapability, DuplexSettings
from duplex_model.minicpmo.runtime.llm import RopeShift
from duplex_model.minicpmo.runtime.stages import Job
from duplex_model.minicpmo.runtime.token2wav import Vocode
from tests.paths import VECTORS

FP32_TOLERANCE = 2e-4
BF16_TOLERANCE = 0.1
NAMES = [
    "duplex_audio",
    "duplex_long",
    "duplex_omni",
    "duplex_vision_only",
    "duplex_text",
    "duplex_force_listen_tts_reset",
    "duplex_window_basic",
    "duplex_window_context",
    "duplex_scripted",
]
# Where we repair the reference. test_unit_loop.py states what these units give instead.
B3_FIRST_UNIT = {"duplex_scripted": 12}
B8_UNITS = {"duplex_scripted": (9, 10)}


@cache
def _wav(name):
    with wave.open(str(VECTORS / name)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def audio(source):
    return None if source is None else _wav(source["file"])[source.get("start") : source.get("end")]


def relative_error(ours, recorded):
    ours = torch.as_tensor(ours).float().cpu()
    assert ours.shape == recorded.shape
    return float((ours - recorded).abs().max() / recorded.abs().max())


class Scenario:
    def __init__(self, name):
        self.name = name
        self.vector = json.loads((VECTORS / f"{name}.json").read_text())
        self.units = self.vector["units"]

    def call(self, model, **overrides):
        settings = DuplexSettings.parse(self.vector["settings"] | {"tts_temperature": 0, "seed": 0} | overrides)
        scripted = "script" in self.units[0]["input"]
        return DuplexCapability(model, settings, steer=self._steer if scripted else None)

    async def prepare(self, call):
        await call.prepare(self.vector["prepare"]["system_prompt"], audio(self.vector["prepare"]["ref_audio"]))

    async def frames(self, model, index):
        given = self.units[index]["input"]
        names, limits = given.get("frames", []), given.get("max_slice_nums")
        limits = limits if isinstance(limits, list) else [limits] * len(names)
        return [await model.frame((VECTORS / n).read_bytes(), k) for n, k in zip(names, limits, strict=True)]

    async def step(self, model, call, index):
        given = self.units[index]["input"]
        if "text" in given:
            await call.prefill_text(given["text"], given["label"])
        else:
            await call.prefill(audio(given.get("audio")), await self.frames(model, index))
        return await call.generate(force_listen=given.get("force_listen", False))

    def _steer(self, unit, slot, picked):
        return self.units[unit]["input"]["script"][slot]


class Comparison(Scenario):
    def __init__(self, name, model, tolerance=FP32_TOLERANCE):
        super().__init__(name)
        self.model, self.tolerance = model, tolerance
        self.recorded = load_file(VECTORS / self.vector["tensors"])
        self.worst = 0.0

    async def run(self, after_unit=lambda index: None):
        with self.call(self.model) as call:
            await self.prepare(call)
            self._check_prompt(call)
            vocoded = _record_vocoder_calls(call)
            last = B3_FIRST_UNIT.get(self.name, len(self.units))
            for index, expected in enumerate(self.units[:last]):
                vocoded.clear()
                unit = await self.step(self.model, call, index)
                self._check_outcome(unit, expected)
                self._check_speech(unit, expected, vocoded, call)
                await call.finalize()
                assert call.context_tokens == expected["cache_len"]["after_finalize"], self._where(index)
                ours = self._tensors(unit.trace, await self.frames(self.model, index)) | await self._last_layer(call)
                self._check_tensors(f"u{index:03}.", ours)
                after_unit(index)
        assert all(int(name[1:4]) >= last for name in self.recorded), "a recorded tensor was not compared"

    def _where(self, index):
        return f"{self.name}, unit {index}"

    def _check_prompt(self, call):
        expected = self.vector["prepare"]
        assert [*call._state.prefix, *call._suffix] == expected["fed"]
        assert call.context_tokens == expected["cache_len"]
        assert {name: getattr(call.usage, name) for name in expected["usage"]} == expected["usage"]
        self._check_tensors("prepare.", self._tensors(call._unit.job.trace, []))

    def _check_outcome(self, unit, expected):
        where = self._where(unit.index)
        assert unit.index + 1 == expected["current_time"], where
        assert unit.input_tokens == expected["prefill_fed"], where
        assert unit.output_tokens == expected["generate_fed"] + expected["finalize_fed"][:1], where
        assert (unit.listening, unit.end_of_turn) == (expected["is_listen"], expected["end_of_turn"]), where
        assert unit.stop == expected["stop"], where
        assert vars(unit.usage) == expected["usage"], where
        if unit.index not in B8_UNITS.get(self.name, ()):
            assert unit.text == expected["text"], where

    def _check_speech(self, unit, expected, vocoded, call):
        where = self._where(unit.index)
        assert unit.codes == expected.get("tts", {}).get("tokens", []), where
        calls = [(c["tokens"], c["last_chunk"], c["samples"]) for c in expected["token2wav"]]
        assert vocoded == calls, where
        assert list(call._state.speech.buffered) == expected["token2wav_buffer_after"], where
        if unit.listening:
            assert unit.audio is None, where
        else:
            zeros = expected["waveform_leading_zeros"]
            assert len(unit.audio) == expected["waveform_samples"], where
            assert not unit.audio[:zeros].any(), where
            assert zeros == len(unit.audio) or unit.audio[zeros : zeros + 16].any(), where

    def _tensors(self, trace, frames):
        ours = {name: torch.cat(parts) for name, parts in trace.items() if name not in ("vpm", "vision_embeds")}
        if "mel" in ours:
            ours["mel"] = ours["mel"].T
        if "last_hidden" in ours:
            ours["last_hidden"] = ours["last_hidden"][0]
        if frames:
            ours["vision_embeds"] = torch.stack(trace["vision_embeds"])
            ours["vision_embeds_every8"] = ours["vision_embeds"][:, ::8]
            encoder = self.model.runtime.vision.encoder
            for i, piece in enumerate(piece for frame in frames for piece in frame.pieces):
                pixels = torch.tensor(piece[::17, ::17], device=trace["vpm"][i].device)
                ours[f"pixels_every17.{i}"] = encoder.normalise(pixels).permute(2, 0, 1)
                ours[f"vpm_every16.{i}"] = trace["vpm"][i][::16]
        return ours

    async def _last_layer(self, call):
        """The cache as the reference has it, with positions from 0."""
        context, stage = call._state.context, self.model.runtime.llm
        if f"u{call._state.units - 1:03}.keys_last_layer" not in self.recorded:
            return {}
        copy = stage.pool.new()  # made by the stage, so it is on the device until the stage's next batch has run
        await Job(self.model.runtime).run(stage, RopeShift(context.pages, copy, -context.offset))
        keys, values = stage.pool.data[-1, stage.pool._slots[copy.ids]].permute(1, 2, 0, 3)
        copy.clear()
        return {"keys_last_layer": keys, "values_last_layer": values}

    def _check_tensors(self, prefix, ours):
        for name in [name for name in self.recorded if name.startswith(prefix)]:
            error = relative_error(ours[name.removeprefix(prefix)], self.recorded.pop(name))
            assert error <= self.tolerance, f"{self.name}, {name}: {error:.1e}"
            self.worst = max(self.worst, error)


class _Listener:
    """Stands between a call and its job, and notes what is handed to Token2Wav."""

    def __init__(self, job, calls):
        self._job, self._calls, self.speech_failed = job, calls, False

    async def run(self, stage, request):
        result = await self._job.run(stage, request)
        assert isinstance(request, Vocode)
        self._calls.append((list(request.codes), request.final, len(result.samples)))
        return result


def _record_vocoder_calls(call):
    calls, speech = [], call._state.speech
    vocode = speech.vocode
    speech.vocode = lambda job, *args, **kwargs: vocode(_Listener(job, calls), *args, **kwargs)
    return calls
