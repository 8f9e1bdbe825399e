import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from duplex_model.minicpmo import DuplexSettings
from duplex_model.minicpmo.nn.sampling import CodeParams, CodeSampler, TextParams, TextSampler, draw
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.settings import AnswerSettings
from tests.paths import TINY, VECTORS

TOLERANCE = 1e-5
CASES = json.loads((VECTORS / "sampling.json").read_text())["cases"]
TENSORS = load_file(VECTORS / "sampling.safetensors")
VOCABULARY = Vocabulary.read(TINY)
# The other cases of the listen controls record them acting on the wrong token.
TEXT_CASES = [
    case
    for case in CASES
    if case["sampler"] == "duplex" and (".listen_" not in case["key"] or case["key"].endswith("_on_listen"))
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sampler(device="cpu"):
    return TextSampler(VOCABULARY, device)


def odds_of(cases, device="cpu", candidates=1008, **overrides):
    settings = [DuplexSettings.parse(case["settings"] | overrides) for case in cases]
    history = torch.full((len(cases), 16), VOCABULARY.chunk_eos)
    for row, case, chosen in zip(history, cases, settings, strict=True):
        recent = case["history"][-chosen.text_repetition_window_size :]
        row[: len(recent)] = torch.tensor(recent)
    logits = torch.stack([TENSORS[f"{case['key']}.logits"] for case in cases])
    params = torch.tensor([chosen.params for chosen in settings])
    return sampler(device).distribution(logits.to(device), params.to(device), history.to(device), candidates)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("candidates", [128, 1008])
def test_text_probabilities_match_with_every_row_under_its_own_parameters(device, candidates):
    cases = [case for case in TEXT_CASES if candidates == 1008 or case["settings"]["top_k"]]
    distribution = odds_of(cases, device, candidates)
    assert len(cases) >= 10
    for case, chunk_eos, listens, tokens, probs in zip(cases, *(part.cpu() for part in distribution), strict=True):
        second = torch.zeros(1008).scatter(0, tokens, probs)
        assert bool(listens) == (case["shortcut_token"] is not None), case["key"]
        if listens:
            second = torch.eye(1008)[case["shortcut_token"]]
        whole = second * (1 - chunk_eos) + torch.eye(1008)[VOCABULARY.chunk_eos] * chunk_eos
        assert (second - TENSORS[f"{case['key']}.second_draw"]).abs().max() <= TOLERANCE, case["key"]
        assert (whole - TENSORS[f"{case['key']}.probs"]).abs().max() <= TOLERANCE, case["key"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draws", [1e-7, 0.5, 1.0])
def test_greedy_picks_match_whatever_the_random_draws(device, draws):
    distribution = odds_of(TEXT_CASES, device, decode_mode="greedy")
    picks = sampler(device).pick(distribution, torch.full((len(TEXT_CASES), 2), draws, device=device))
    assert picks.tolist() == [[case["greedy_token"], case["shortcut_token"] is None] for case in TEXT_CASES]


def test_picks_follow_the_recorded_distribution():
    case, steps = TEXT_CASES[0], 200
    even = (torch.arange(steps) + 0.5) / steps
    draws = torch.cartesian_prod(even, even)
    distribution = odds_of([case], candidates=128)
    tokens, in_history = (
        sampler().pick(type(distribution)(*(x.expand(len(draws), *x.shape[1:]) for x in distribution)), draws).T
    )
    assert (tokens.bincount(minlength=1008) / len(draws) - TENSORS[f"{case['key']}.probs"]).abs().max() < 1.5 / steps
    assert torch.equal(in_history.bool(), tokens != VOCABULARY.chunk_eos)


@pytest.mark.parametrize("level", [-8.0, 8.0])
def test_a_listen_scale_above_one_favours_listening_whatever_the_sign(level):
    logits = torch.full((2, 1008), level)
    params = torch.tensor([TextParams(), TextParams(listen_scale=1.2)])
    distribution = sampler().distribution(logits, params, torch.full((2, 1), VOCABULARY.chunk_eos), 1008)
    plain, scaled = distribution.probs[distribution.tokens == VOCABULARY.listen]
    assert scaled > 3 * plain


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [case for case in CASES if case["sampler"] == "turn"], ids=lambda c: c["key"])
def test_the_probabilities_of_an_answer_match(device, case):
    given = case["settings"]
    settings = AnswerSettings.parse(given | {"text_repetition_penalty": given["repetition_penalty"]})
    inputs = TENSORS[f"{case['key']}.logits"], settings.params(spoken=given["generate_audio"]), case["history"]
    distribution = sampler(device).distribution(*(torch.as_tensor(each, device=device)[None] for each in inputs), 128)
    probs = torch.zeros(1008).scatter(0, distribution.tokens[0].cpu(), distribution.probs[0].cpu())
    assert (float(distribution.chunk_eos), bool(distribution.listens)) == (0, False)
    assert (probs - TENSORS[f"{case['key']}.probs"]).abs().max() <= TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [case for case in CASES if "tts" in case["sampler"]], ids=lambda c: c["key"])
def test_code_probabilities_match_in_a_batch_with_filters_or_without(device, case):
    given, logits = case["settings"], TENSORS[f"{case['key']}.logits"][None].to(device)
    params = CodeParams(*(given.get(name, 0) for name in ("temperature", "repetition_penalty", "top_p", "top_k")))
    eos_bias = torch.tensor([-torch.inf if given.get("eos_blocked") else 0], device=device)
    for filtered in {True, "top_p" in given}:
        history = torch.tensor([[logits.shape[1] - 1] * 16 * filtered + case["history"]], device=device).long()
        codes = CodeSampler(torch.tensor([params], device=device), filtered=filtered)
        probs = codes.probs(logits, history, eos_bias)
        assert (probs[0].cpu() - TENSORS[f"{case['key']}.probs"]).abs().max() <= TOLERANCE


@given(
    st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 1 / 3, 1]), min_size=1, max_size=40).filter(any),
    st.sampled_from([2.0**-53, 1e-7, 0.5, 1.0]),
)
def test_a_draw_never_lands_on_an_impossible_token(weights, draws):
    probs = torch.tensor([weights], dtype=torch.float32) / np.sum(weights)
    assert weights[draw(probs, torch.tensor([draws]))] > 0
