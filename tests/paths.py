from importlib.util import find_spec
from pathlib import Path

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
VECTORS = DATA / "vectors"
_PIPECAT = find_spec("pipecat")  # its wheel has the turn model
SMART_TURN = _PIPECAT and Path(_PIPECAT.origin).parent / "audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx"
