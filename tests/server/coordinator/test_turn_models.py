import pytest

from duplex_model.errors import StartupError
from duplex_server.coordinator.turn_models import open_pool


async def test_a_model_that_cannot_be_had_stops_the_start_only_if_it_was_asked_for(tmp_path, monkeypatch, caplog):
    with pytest.raises(StartupError, match="There is no file"):
        async with open_pool(str(tmp_path / "model.onnx"), 1):
            pass
    for name, value in {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path, "DUPLEX_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    async with open_pool(None, 1) as pool:
        assert (pool.name, pool.ready, await pool.probability(None)) == (None, 0, None)
    assert "a silence timer ends each turn. Could not download pipecat-ai/smart-turn-v3" in caplog.text
