"""From flags and variables to the choice of an engine."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from duplex_model.cascade.options import CascadeOptions
from duplex_model.minicpmo.options import ModelOptions
from duplex_server.cli import commands
from duplex_server.engine import gpu
from tests.serving import PROGRAM, environment


@pytest.fixture
def choose(monkeypatch):
    """The choice that a command line makes, or the message that refuses it."""
    chosen = []
    monkeypatch.setattr(commands, "engine_factory", chosen.append)
    monkeypatch.setattr("duplex_server.server.serve", lambda options, choice, factory_of: factory_of(choice))
    monkeypatch.setattr(commands, "_run", lambda command, *_: command and command.close())
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)

    def choose(line, env=None):
        result = CliRunner().invoke(commands.app, line.split(), env=env)
        return chosen.pop() if result.exit_code == 0 else " ".join(result.output.split())

    return choose


@pytest.mark.parametrize("command", ["serve", "talk a.wav"])
@pytest.mark.parametrize(
    ("engine", "flags", "expected"),
    [
        (
            "minicpmo",
            "--model=m --device=cuda:1 --random-weights --flow-steps=2 --precision=fp32 --token2wav-precision=fp32",
            ModelOptions(
                "m", "cuda:1", random_weights=True, flow_steps=2, precision="fp32", token2wav_precision="fp32"
            ),
        ),
        (
            "cascade",
            "--asr-model=a --asr-language=de --tts-voice=v --llm-model=l --llm-url=u --llm-api-key=k",
            CascadeOptions(
                asr_model="a", asr_language="de", tts_voice="v", llm_model="l", llm_url="u", llm_api_key="k"
            ),
        ),
    ],
)
def test_flags_and_variables_reach_the_engine(choose, command, engine, flags, expected):
    flags += " --no-speech --max-calls=3 --window-tokens=900"
    expected = replace(expected, speech=False, max_calls=3, window_tokens=900)
    pairs = (flag.removeprefix("--").partition("=") for flag in flags.split())
    variables = {f"DUPLEX_{name.upper().replace('-', '_')}": value or "true" for name, _, value in pairs}
    for choice in (choose(f"{command} {flags}"), choose(command, variables)):
        assert (choice.name, getattr(choice, engine)) == (engine, expected)


@pytest.mark.parametrize(
    ("flags", "engine", "reason"),
    [
        ("", "cascade", "no NVIDIA driver"),
        ("--device cpu", "cascade", "--device cpu"),
        ("--device cuda", "minicpmo", "--device cuda"),
        ("--device cpu --model m", "minicpmo", "--model"),
        ("--precision auto", "minicpmo", "--precision"),
        ("--device cpu --engine minicpmo", "minicpmo", "--engine"),
        ("--tts-voice some", "cascade", "--tts-voice"),
    ],
)
def test_the_choice_comes_with_its_reason(choose, monkeypatch, flags, engine, reason):
    monkeypatch.setattr(gpu, "has_driver", lambda: False)
    choice = choose(f"serve {flags}").decided()
    assert choice.name == engine
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--engine cascade --random-weights", "--random-weights is for MiniCPM-o and --engine cascade is"),
        ("--engine cascade --device cuda", "--device cuda is for MiniCPM-o"),
        ("--engine minicpmo --tts-voice v", "--tts-voice is for the CPU engine"),
        ("--llm-url u --model m", "--model is for MiniCPM-o and --llm-url is for the CPU engine"),
    ],
)
def test_a_flag_is_refused_beside_the_other_engine(choose, flags, message):
    assert message in choose(f"serve {flags}")


def test_with_a_driver_the_probe_decides(choose, monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    assert "There is no GPU cuda:99" in gpu.why_unusable(ModelOptions(device="cuda:99"))
    monkeypatch.setattr(gpu, "why_unusable", lambda options: None)
    assert choose("serve").decided().name == "minicpmo"


def test_without_a_driver_deciding_imports_no_torch():
    code = """if True:
        import sys
        from duplex_server.engine import gpu, selection
        gpu.has_driver = lambda: False
        options = selection.ModelOptions(), selection.CascadeOptions()
        selection.EngineChoice(selection.EngineName.AUTO, "", *options).decided()
        sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_gpu_offers_the_cpu_engine():
    command = [*PROGRAM, "--host", "127.0.0.1", "--port", "0", "--device", "cuda:99"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert "Using MiniCPM-o. --device cuda:99 asks for it." in result.stderr
    assert "--engine cascade" in result.stderr.splitlines()[-1]
