import pytest

from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import EngineInfo
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.engine.selection import EngineChoice, EngineName


@pytest.mark.parametrize(
    ("asked", "details", "again"),
    [("auto", {}, "none"), ("auto", {"quantize": "fp8"}, "fp8"), ("int4", {"quantize": "awq"}, "int4")],
)
def test_a_restart_gets_neither_another_engine_nor_narrower_weights(asked, details, again):
    choice = EngineChoice(EngineName.AUTO, "", ModelOptions(quantize=asked), CascadeOptions())
    restart = choice.like(EngineInfo("minicpmo", 1, True, True, True, details=details))
    assert (restart.name, restart.minicpmo.quantize) == (EngineName.MINICPMO, again)
