import asyncio
import base64
import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from duplex_model.errors import BadInputError
from duplex_server import limits
from duplex_server.media.voices import Voices
from duplex_server.options.data_dir import data_folder
from tests.paths import DATA
from tests.server.api.api import refusal, spoken
from tests.server.api.recordings import wav
from tests.server.clips import tone

pytestmark = pytest.mark.asyncio(loop_scope="module")

CLIP = tone(1, 16_000)
FORMAT_1 = DATA / "voices/format-1.json"


async def listed(api):
    return {voice["id"]: voice for voice in (await api.http.get("/v1/voices")).json()["data"]}


async def test_a_voice_is_added_used_and_deleted(api, tmp_path):
    assert await listed(api) == {}
    assert not (tmp_path / "data").exists()
    added = (await api.add_voice("Mine", wav(CLIP))).json()
    assert (added["id"], added["seconds"]) == ("mine", 1)
    assert await listed(api) == {"mine": added}
    assert refusal(await api.add_voice("mine", wav(-CLIP)), 409)["code"] == "voice_exists"

    api.server.context.voices = Voices(tmp_path / "data")
    for voice in ("MINE", {"id": "mine"}):
        await api.create(**spoken(voice=voice))
        assert np.abs(api.engine.chats[-1].voice - CLIP).max() <= 2**-15

    assert (await api.http.delete("/v1/voices/mine")).json()["deleted"]
    assert await listed(api) == {}
    assert refusal(await api.http.delete("/v1/voices/mine"), 404)["code"] == "voice_not_found"


async def test_a_long_clip_is_cut_and_an_engine_that_cannot_clone_warns(api):
    api.engine.info = replace(api.engine.info, voice_cloning=False)
    api.server.use_engine(api.engine)
    added = (await api.add_voice("long", wav(tone(400, 1000, 100), 1000))).json()
    assert added["seconds"] == 10
    assert [warning["code"] for warning in added["warnings"]] == ["voice_cut", "no_voice_cloning"]


async def test_unfit_clips_and_names_are_refused(api, tmp_path):
    for name, data, cause in [
        ("a", wav(CLIP * 0), "is silent"),
        ("a", wav(CLIP[:8000]), "lasts 0.50 s; it needs at least 1 s"),
        ("a", b"", "is empty"),
        ("Alloy", wav(CLIP), "means the default voice"),
        *((name, wav(CLIP), "cannot name a voice") for name in ("", "../a", "a\n", "a\0", ".lock", "a" * 65)),
    ]:
        assert cause in refusal(await api.add_voice(name, data), 400)["message"]
    assert "--data-binary" in refusal(await api.http.post("/v1/voices", content=wav(CLIP)), 400)["message"]
    assert "--data-binary" in refusal(await api.http.post("/v1/voices", files={"a": wav(CLIP)}), 415)["message"]
    refusal(await api.add_voice("a", wav(CLIP), headers={"Origin": "https://other.example"}), 403)
    assert not (tmp_path / "data").exists()


async def test_owners_see_only_their_own(tmp_path):
    voices, owners = Voices(tmp_path), ["", "open", "../open", "A", "a", "\0\ud800" * 300]
    for index, owner in enumerate(owners):
        await voices.add(owner, f"v{index}", CLIP)
    for index, owner in enumerate(owners):
        assert [voice.name for voice in await voices.all(owner)] == [f"v{index}"]
    for name in ("v0", "../open/v0"):
        for act in (voices.read, voices.delete):
            with pytest.raises(BadInputError, match="no voice called"):
                await act("a", name)


async def test_the_count_is_bounded_even_in_a_race(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VOICES", 2)
    results = await asyncio.gather(*(Voices(tmp_path).add("", name, CLIP) for name in "abcd"), return_exceptions=True)
    assert sum("limit of 2 voices" in str(result) for result in results) == 2
    assert len(await Voices(tmp_path).all("")) == 2


async def test_format_1_opens_beside_files_that_do_not(api, tmp_path):
    (folder := tmp_path / "data/voices/open").mkdir(parents=True)
    shutil.copy(FORMAT_1, folder / "old.json")
    record = json.loads(FORMAT_1.read_text())
    damaged = {
        "cut": FORMAT_1.read_text()[:999],
        "empty": "",
        "list": "[]",
        "changed": json.dumps(record | {"pcm16": base64.b64encode(b"ab" * 16_000).decode()}),
    }
    for name, text in (damaged | {"newer": '{"format": 2}'}).items():
        (folder / f"{name}.json").write_text(text)

    voices = await listed(api)
    assert voices.pop("old") == {"id": "old", "object": "voice", "created": record["created"], "seconds": 1}
    assert np.abs(await api.server.context.voices.read("", "old") - CLIP).max() <= 2**-16
    assert voices.keys() == {*damaged, "newer"}
    for name, voice in voices.items():
        assert ("has format 2" if name == "newer" else "is damaged") in voice["problem"]
        assert voice["problem"] in refusal(await api.post(**spoken(voice=name)), 400)["message"]
        assert (await api.http.delete(f"/v1/voices/{name}")).status_code == 200


@pytest.mark.parametrize("samples", [16_000, 16_001, 16_002, 160_000])
async def test_a_listing_decodes_no_clip(tmp_path, monkeypatch, samples):
    added = await Voices(tmp_path).add("", "mine", np.resize(CLIP, samples))
    monkeypatch.setattr(base64, "b64decode", None)
    assert await Voices(tmp_path).all("") == [added]


async def test_a_full_disk_leaves_nothing_half_written(api, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await api.add_voice("first", wav(CLIP))
    before = set(tmp_path.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left on device" in refusal(await api.add_voice("second", wav(CLIP)), 507)["message"]
    assert set(tmp_path.rglob("*")) == before
    assert (await api.add_voice("second", wav(CLIP))).status_code == 201


async def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert data_folder(None) == Path("/data/duplex-server")
    monkeypatch.setenv("XDG_DATA_HOME", "relative")
    assert data_folder(None) == Path.home() / ".local/share/duplex-server"
