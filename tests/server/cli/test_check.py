import asyncio
import re
import subprocess
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml

from duplex_model.cascade.options import CascadeOptions
from duplex_model.errors import StartupError
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.minicpmo.loading import reference, rounding_costs
from duplex_model.minicpmo.nn.token2wav.estimator import Estimator
from duplex_model.minicpmo.nn.token2wav.vocoder import Vocoder
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.cli import check as check_command
from duplex_server.cli.check import Report, _compare_token2wav
from duplex_server.engine.selection import EngineChoice, EngineName
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.server import fakes
from tests.serving import PROGRAM, ROOT, TINY_FLAGS, environment


def check(*flags, program=PROGRAM, env=None):
    """The exit code, and the report's lines by label."""
    command = [*program, "check", *map(str, flags)]
    result = subprocess.run(command, cwd=ROOT, env=environment(env), capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert "Traceback" not in result.stderr
    return result.returncode, dict(line.split(maxsplit=1) for line in result.stdout.splitlines())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def test_the_cpu_engine_speaks_the_right_answer():
    code, lines = check("--engine", "cascade")
    assert "France" in lines["Understood"]
    assert "Paris" in lines["Said"]
    assert "Opus yes, mp3 yes, aac yes, h264 yes" in lines["Codecs"]
    assert (code, lines["Result"]) == (0, "It works.")


def test_the_right_text_with_the_wrong_speech_fails():
    code, lines = check("--llm-model", "knowing", program=fakes.PROGRAM)
    assert (code, lines["Result"]) == (1, "FAILED: Answer")
    assert "the speech does not" in lines["Answer"]


@pytest.mark.parametrize(
    ("flags", "why"), [(["--quick"], "not the released model"), (["--random-weights"], "are random")]
)
def test_untrained_weights_fail_and_say_why(flags, why):
    code, lines = check(*TINY_FLAGS, *flags)
    assert (code, lines["Result"]) == (1, "FAILED: Answer")
    assert why in lines["Answer"]
    assert lines["Narrower"].startswith("not compared")


class InProcess:
    """Stands for an engine's process, of which five would take a minute to start."""

    def __init__(self, engine):
        self.info, self.open, self.close = engine.info, engine.open, engine.close

    @classmethod
    async def start(cls, factory):
        return cls(await factory())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_each_narrower_setting_gets_its_figures_and_its_answer(checkpoint, monkeypatch, capsys, device):
    started = []

    async def load(options):
        if options.quantize == "fp8":
            raise StartupError("There is too little memory.", "Free some.")
        started.append((engine := await MiniCPMOEngine.load(options)).info)
        return engine

    monkeypatch.setattr(check_command, "EngineProcess", InProcess)
    monkeypatch.setattr(check_command, "_CALL_S", 1)
    monkeypatch.setattr(check_command, "_transcribe", lambda speech: "Paris" * (len(started) == 1))
    options = ModelOptions(str(checkpoint), device, max_calls=1, flow_steps=1, quantize="int4")
    choice, report = EngineChoice(EngineName.MINICPMO, "", options, CascadeOptions()), Report()
    await check_command._compare_narrower(choice, lambda each: partial(load, each.minicpmo), {}, report)

    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    print(lines)
    names = "token2wav_precision", "kv_cache", "quantize"
    widest, *others = ({name: info.details.get(name) for name in names}.items() for info in started)
    assert [dict(other - widest) for other in others] == [
        {"token2wav_precision": "float16"},
        {"kv_cache": "float8_e4m3fn"},
        {"quantize": "int4"},
    ]
    errors = [float(re.match(r"logit error (.*?)%", lines[label])[1]) for label in ("Cache-fp8", "LLM-fp8", "LLM-int4")]
    assert 0 < min(errors) <= max(errors[:2]) < errors[2] < 60
    assert lines["Widest"] == "It names Paris: Paris"
    assert re.match(r"the mel differs by \d.* It does not name Paris", lines["Voice-fp16"])
    assert lines["LLM-fp8"].endswith("No answer. There is too little memory. Free some.")
    assert not report.failures


async def test_a_comparison_that_runs_out_of_memory_is_not_measured_and_no_failure(checkpoint, monkeypatch, capsys):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. " + "Advice. " * 100)

    async def start(factory):
        return SimpleNamespace(info=replace(fakes.FakeEngine().info, speech=False), close=partial(asyncio.sleep, 0))

    monkeypatch.setattr(check_command.EngineProcess, "start", start)
    monkeypatch.setattr(check_command, "_ask", lambda *_: asyncio.sleep(0, check_command._Answer("Paris.")))
    monkeypatch.setattr(rounding_costs, "RoundingCosts", out_of_memory)
    monkeypatch.setattr(reference, "compare", out_of_memory)
    choice = EngineChoice(EngineName.MINICPMO, "", ModelOptions(str(checkpoint), "cpu"), CascadeOptions())
    await check_command.check(choice, lambda _: None)

    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    for label in ("Voice-fp16", "Cache-fp8", "LLM-fp8", "LLM-int4", "Token2Wav"):
        assert lines[label].startswith("not measured. OutOfMemoryError: CUDA out of memory.")
    assert lines["LLM-int4"].endswith("It names Paris: Paris.")
    assert lines["Result"] == "It works."


def test_a_failed_start_does_not_hide_the_comparison(checkpoint):
    code, lines = check("--model", checkpoint, "--device", "cpu", "--max-calls", 1, "--window-tokens", 10**10)
    assert (code, lines["Result"]) == (1, "FAILED: Start")
    assert lines["Token2Wav"].startswith("agrees with the reference in float32")


@pytest.mark.parametrize(("part", "method"), [(Estimator, "solve"), (Vocoder, "pitch"), (Vocoder, "excite")])
async def test_a_real_difference_from_the_reference_fails(checkpoint, monkeypatch, capsys, part, method):
    right = getattr(part, method)

    def wrong(*arguments):
        result = right(*arguments)
        return (0.9 * result[0], *result[1:]) if isinstance(result, tuple) else 0.9 * result

    monkeypatch.setattr(part, method, wrong)
    report = Report()
    await _compare_token2wav(ModelOptions(str(checkpoint), "cpu", flow_steps=1), report, loaded=True)
    assert report.failures == ["Token2Wav"]
    assert "differs from the reference" in capsys.readouterr().out


async def test_without_the_reference_the_report_says_how_to_install_it(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(reference, "_VERSION", "0.0.0")
    report = Report()
    await _compare_token2wav(ModelOptions(str(checkpoint), "cpu"), report, loaded=True)
    assert not report.failures
    assert "pip install --no-deps stepaudio2-minicpmo==0.1.1 scipy einops" in capsys.readouterr().out


def test_a_checkpoint_cannot_have_the_reference_build_another_class(tmp_path):
    (tmp_path / "flow.yaml").write_text("flow: !new:cosyvoice2.flow.decoder_dit.MLP {in_features: 1}")
    with pytest.raises(yaml.constructor.ConstructorError):
        reference.Reference(tmp_path, 1, torch.zeros(1))


def test_the_report_holds_no_secrets():
    url = "http://ada:sesame@127.0.0.1:1/v1?key=sesame"
    env = {"DUPLEX_LLM_API_KEY": "hunter2"}
    _, lines = check(
        "--llm-url", url, "--llm-model", "refused", "--tts-voice", "hunter2", program=fakes.PROGRAM, env=env
    )
    assert "http://***@127.0.0.1:1/v1?***" in lines["Weights"]
    assert "hunter2" not in str(lines)
    assert lines["Start"] == "FAILED. There is no model. Fetch one."


def test_paths_lose_their_user_names(monkeypatch, capsys):
    monkeypatch.setenv("HOME", "/srv/people/ada")
    Report().add("Paths", "/srv/people/ada/m /scratch/ada/m /tmp/cache-ada/m /mnt/c/Users/Bob/m /opt/adapter\x1b")
    assert capsys.readouterr().out.split(maxsplit=1)[1] == (
        "~/m /scratch/USER/m /tmp/cache-USER/m /mnt/c/Users/USER/m /opt/adapter\n"
    )
