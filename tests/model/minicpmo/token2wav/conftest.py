import pytest
import torch

from duplex_model.minicpmo.loading.checkpoint import read_tensors
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from tests.model.minicpmo.token2wav.small import write_small_token2wav


@pytest.fixture(scope="module", autouse=True)
def _without_tf32():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("token2wav")
    write_small_token2wav(folder)
    return folder


@pytest.fixture
def small(small_folder):
    """The tensors by file, which a test may replace, and the configuration."""
    files = {file: read_tensors(small_folder / file) for file in ("flow.pt", "hift.pt")}
    shapes = {name: tuple(tensor.shape) for name, tensor in files["hift.pt"].items()}
    return files, Token2WavConfig.read(small_folder / "flow.yaml", shapes)
