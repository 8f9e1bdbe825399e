"""The real program on the real engine, with small checkpoints."""

import asyncio
import itertools
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import numpy as np
import openai
import openbmb_realtime as sdk
import pytest
import soundfile

from duplex_server import limits
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.paths import TINY, VECTORS
from tests.server.client import append, b64, dial, init, second
from tests.server.clips import grey, write_clip
from tests.server.phone import QUESTION
from tests.server.protocols.live.record import LiveRecord
from tests.serving import PROGRAM, ROOT, TINY_FLAGS, environment, serve


def vector(name):
    return json.loads((VECTORS / f"duplex_{name}.json").read_text())


def sound(source):
    samples, _ = soundfile.read(VECTORS / source["file"], dtype="float32")
    return samples[source.get("start") : source.get("end")]


def run(*arguments, env=None):
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment(env), capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def server():
    with serve(*TINY_FLAGS) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def messages(units, chunk_bytes):
    """Cuts the whole sound with no regard for units, but for a cut where a unit has frames."""
    data = b"".join(sound(unit["input"]["audio"]).tobytes() for unit in units)
    extras = {
        64_000 * index: {
            "video_frames": [b64((VECTORS / name).read_bytes()) for name in unit["input"]["frames"]],
            "max_slice_nums": unit["input"]["max_slice_nums"],
        }
        for index, unit in enumerate(units)
        if unit["input"].get("frames")
    }
    cuts = sorted({*range(0, len(data), chunk_bytes), *extras, len(data)})
    return [append(data[start:end], **extras.get(start, {})) for start, end in itertools.pairwise(cuts)]


async def replay(server, name, chunk_bytes, *, settings_in_url=False):
    recorded = vector(name)
    settings = {name: value for name, value in recorded["settings"].items() if value is not None} | {"barge_in": False}
    query = {"mode": "audio"} | (settings if settings_in_url else {})
    async with dial(server, urlencode(query)) as caller:
        await caller.start(
            system_prompt=recorded["prepare"]["system_prompt"],
            voice={"ref_audio_base64": b64(sound(recorded["prepare"]["ref_audio"]))},
            config={} if settings_in_url else recorded["settings"] | {"barge_in": False},
        )

        async def speak():
            for message in messages(recorded["units"], chunk_bytes):
                await caller.send(message)

        speaking = asyncio.create_task(speak())
        for unit in recorded["units"]:
            deltas = await caller.unit()
            first = deltas[0]
            assert {
                "index": first["chunk_index"],
                "is_listen": first["kind"] == "listen",
                "text": first.get("text", ""),
                "end_of_turn": deltas[-1].get("end_of_turn", False),
            } == {key: unit[key] for key in ("index", "is_listen", "text", "end_of_turn")}, name
            heard = first["chunk_usage"]["input_token_details"]
            assert {f"input_{kind}": count for kind, count in heard.items()}.items() <= unit["usage"].items()
        await speaking
        assert [warning["code"] for warning in caller.warnings] == ["context_trimmed"] * name.startswith("window")


async def misbehave(server):
    async with dial(server, "mode=video&colour=red") as caller:
        await caller.start(voice={"ref_audio_base64": b64(np.tile(sound({"file": "inputs/voice.wav"}), 5))})
        picture = (VECTORS / "inputs/vga.png").read_bytes()
        for message in (
            '{"type": "input.append", "input": {',
            append("not base64!"),
            append(second(np.nan)),
            append(second(0), video_frames=[b64(picture[: len(picture) // 2])]),
        ):
            await caller.send(message)
        assert [(await caller.unit())[0]["chunk_index"] for _ in range(2)] == [0, 1]
        assert sorted(warning["code"] for warning in caller.warnings) == [
            "bad_frame",
            "invalid_base64",
            "invalid_json",
            "invalid_samples",
            "unknown_setting",
            "voice_cut",
        ]
        await caller.send(" " * (limits.MESSAGE_BYTES + 1))
        assert (await caller.goodbye())[0]["code"] == "message_too_large"

    for payload, cause in [
        ({"config": {"temperature": "hot"}}, "temperature"),
        ({"system_prompt": "天 " * 30_000}, "prompt"),
        ({"voice": {"ref_audio_base64": b64([0.5])}}, "voice"),
    ]:
        async with dial(server) as caller:
            await caller.send(init(**payload))
            error, _, _ = await caller.goodbye()
            assert error["code"] == "invalid_request"
            assert cause in error["message"]


async def test_callers_at_once_get_the_recorded_answers_beside_a_bad_one(server):
    await asyncio.gather(
        replay(server, "audio", 2_560),
        replay(server, "omni", 64_000),
        replay(server, "long", 1_000_003),
        replay(server, "window_basic", 7_777),
        replay(server, "window_context", 90_001, settings_in_url=True),
        misbehave(server),
    )


async def test_force_listen_ends_the_turn(server):
    recorded = vector("audio")
    cut = next(unit["index"] for unit in recorded["units"] if unit["turn_open_after"]) + 1
    assert not recorded["units"][cut]["is_listen"]
    async with dial(server) as caller:
        await caller.start(
            system_prompt=recorded["prepare"]["system_prompt"],
            ref_audio_base64=b64(sound(recorded["prepare"]["ref_audio"])),
            config=recorded["settings"],
        )
        for unit in recorded["units"][: cut + 1]:
            samples = sound(unit["input"]["audio"])
            await caller.send(append(samples[:640], force_listen=unit["index"] == cut))
            await caller.send(append(samples[640:]))
            deltas = await caller.unit()
    assert [(delta["kind"], delta["end_of_turn"]) for delta in deltas] == [("listen", True)]


async def test_the_official_sdk_holds_a_call_with_speech(small_checkpoint, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    recorded = vector("audio")
    last = next(unit["index"] for unit in recorded["units"] if unit["end_of_turn"])
    units = recorded["units"][: last + 1]
    with serve("--model", small_checkpoint, "--device", "cpu", "--max-calls", 2) as server:
        client = sdk.RealtimeClient(
            api_key="unused", base_url=f"{server.url}?decode_mode=greedy&tts_temperature=0&barge_in=0"
        )
        session = await client.audio.connect(
            model="minicpm-o-4.5-realtime",
            system_prompt=recorded["prepare"]["system_prompt"],
            reference_audio_base64=b64(sound(recorded["prepare"]["ref_audio"])),
            config=sdk.RealtimeConfig(length_penalty=1.1, max_kv_tokens=2000, tts_enabled=True),
        )
        for unit in units:
            await session.send_audio(sound(unit["input"]["audio"]).tobytes())
        events = []
        async for event in session:
            events.append(event)
            if isinstance(event, sdk.TurnCompleted):
                await session.close()

    def of(kind):
        return [event for event in events if isinstance(event, kind)]

    assert "".join(event.text for event in of(sdk.TextDelta)) == "".join(unit["text"] for unit in units)
    speech = [np.frombuffer(event.audio, "<f4") for event in of(sdk.AudioDelta)]
    assert [len(piece) for piece in speech] == [u["waveform_samples"] for u in units if not u["is_listen"]]
    assert 0 < np.abs(np.concatenate(speech)).max() <= 1
    assert (len(of(sdk.TurnCompleted)), of(sdk.ErrorEvent), events[-1].reason) == (1, [], "user_stop")
    assert session.usage.audio_output_tokens == sum(unit["usage"]["output_audio_tokens"] for unit in units)


async def test_a_half_duplex_call_answers_a_spoken_question_once_it_has_ended(server):
    async with dial(server, "mode=half_duplex") as caller:
        await caller.start(config={"seed": 0, "max_turn_tokens": 20}, extensions={"transcripts": True})
        assert (caller.created["mode"], caller.created["engine"]["half_duplex"]) == ("turn_based", True)
        for chunk in np.split(np.pad(QUESTION, (0, 48_000 - len(QUESTION))), 75):
            await caller.send(append(chunk))
        events = []
        while not {"input.transcript", True} <= {event.get("end_of_turn") or event["type"] for event in events}:
            events.append(await caller.event())
    assert any("France" in event["text"] for event in events if event["type"] == "input.transcript")
    first = next(event for event in events if event.get("kind") == "text")
    assert "after_turn_ms" in first["metrics"]
    assert (
        next(event for event in events if event.get("end_of_turn"))["chunk_usage"]["input_token_details"][
            "audio_tokens"
        ]
        == 20
    )


async def test_live_and_the_audio_routes_work_with_this_engine(small_checkpoint, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve("--model", small_checkpoint, "--device", "cpu", "--random-weights", "--max-calls", 2) as server:
        sockets, record = f"{server.url.replace('http', 'ws', 1)}/v1", LiveRecord()
        async with openai.AsyncOpenAI(api_key="unused", base_url=f"{server.url}/v1", websocket_base_url=sockets) as ai:
            speech = await ai.audio.speech.create(model="any", voice="alloy", input="Hi there.", response_format="wav")
            heard = await ai.audio.transcriptions.create(
                model="any", file=speech.content, response_format="verbose_json"
            )
            async with ai.live.connect(extra_query={"seed": "0", "barge_in": "0"}) as call, asyncio.timeout(120):
                await call.session.start(session={"model": "any", "instructions": "Be brief."})
                await call.session.input_audio.append(audio=b64(bytes(9 * 48_000)))
                while not (record.words("output") and record.sound.any()):
                    assert record.add(await call.recv_bytes())["type"] != "error"
    assert heard.duration == pytest.approx((len(speech.content) - 44) / 48_000, abs=0.1)
    assert heard.duration > 0.1
    assert set(record.words("output").split()) == {"bla"}


def test_talk_on_a_wav_gives_the_recorded_replies_with_speech(small_checkpoint, tmp_path):
    recorded = vector("audio")
    last = next(unit["index"] for unit in recorded["units"] if unit["end_of_turn"])
    units = recorded["units"][: last + 1]
    first = next(unit["index"] for unit in units if not unit["is_listen"])
    samples = np.concatenate([sound(unit["input"]["audio"]) for unit in units])
    soundfile.write(tmp_path / "a.wav", samples, 16_000, "FLOAT")
    result = run(
        *("talk", tmp_path / "a.wav", "--model", small_checkpoint, "--device", "cpu", "--out", tmp_path),
        *("--prompt", recorded["prepare"]["system_prompt"], "--voice", VECTORS / "inputs/voice.wav"),
        *("--tail", 0, "--set", "decode_mode=greedy"),
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"[00:{first + 1:04.1f}] {''.join(unit['text'] for unit in units).strip()}\n"
    assistant = soundfile.read(tmp_path / "a-call.wav")[0][:, 1]
    assert first + 1 <= np.flatnonzero(assistant)[0] / 24_000 < first + 3


def test_talk_on_an_mp4_with_random_weights_follows_the_script(tmp_path):
    samples = sound({"file": "inputs/speech.wav", "end": 32_000})
    video = write_clip(tmp_path / "a.mp4", "mp4", codec="aac", samples=samples, rate=16_000, pictures=[grey(9)] * 8)
    result = run(
        *("talk", video, *TINY_FLAGS, "--random-weights", "--out", tmp_path),
        *("--tail", 6, "--set", "seed=0", "--set", "force_listen_count=0"),
    )
    assert (result.returncode, result.stdout) == (0, "[00:01.0] bla bla bla bla bla\n"), result.stderr
    assert "weights are random" in result.stderr
    assert "Warning" not in result.stderr
    assert "leaked" not in result.stderr


@pytest.fixture
def empty_hub():
    class NotFound(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), NotFound) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}", asked
        hub.shutdown()


def refusal(*flags, env=None):
    """The cause and the fix of a start that must fail."""
    result = run("--port", 0, *flags, env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    cause, fix = result.stderr.splitlines()[-2:]
    assert (cause.split(":")[0], fix.split(":")[0]) == ("Cannot start", "Fix")
    return cause, fix


def test_a_missing_gpu_is_named():
    cause, fix = refusal("--model", TINY, "--no-speech", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in cause
    assert "--device cpu" in fix


def test_too_little_memory_is_named_before_any_is_taken():
    cause, fix = refusal(*TINY_FLAGS, "--max-calls", 10_000, "--window-tokens", 10**6)  # beyond any machine
    assert "too little memory" in cause
    assert "--window-tokens" in fix


def test_a_failed_download_is_named(empty_hub, tmp_path):
    url, asked = empty_hub
    env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    cause, fix = refusal("--model", "nobody/nothing", "--device", "cpu", env=env)
    assert "Could not download nobody/nothing" in cause
    assert "folder" in fix
    assert any("nobody/nothing" in path for path in asked)
