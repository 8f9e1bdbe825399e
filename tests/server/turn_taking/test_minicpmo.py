"""Interrupting MiniCPM-o, on a small checkpoint that follows the script, in simulated time."""

import numpy as np

from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.synthetic.script import Scripted
from tests.clock import simulated
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, Phone


@simulated
async def test_lasting_speech_cuts_a_reply_makes_the_model_listen_and_is_transcribed(tmp_path):
    options = ModelOptions(str(write_small_checkpoint(tmp_path)), "cpu", max_calls=1, random_weights=True)
    engine = await MiniCPMOEngine.load(options, Scripted())
    caller = Phone(engine, SpeechModels(ScriptedRecogniser("yeah")), buffer_s=engine.info.playback_buffer_ms / 1000)
    extensions = {"playback": True, "transcripts": True}
    await caller.dial(extensions, seed=0, force_listen_count=0)
    await caller.stay(2)
    await caller.stay(3.5, np.tile(QUESTION[:20_000], 2)[:32_000])
    await caller.hang_up()
    await engine.close()

    assert caller.of("session.created")[0]["extensions"] == extensions
    assert caller.steering == ["duck", "flush"]
    (truncated,) = caller.of("response.truncated")
    assert abs(truncated["played_ms"] - caller.played_ms(1)) <= 1
    assert (truncated["played_ms"] // 1000, truncated["text"]) == (1, "bla")  # a word takes a second
    assert [transcript["text"] for transcript in caller.of("input.transcript")] == ["yeah"]
    units = [delta["kind"] for delta in caller.of("response.output.delta") if "chunk_index" in delta]
    assert units == ["text", "text", "text", "listen", "text"]
