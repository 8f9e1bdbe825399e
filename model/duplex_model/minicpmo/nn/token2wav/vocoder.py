"""HiFT: a mel to a waveform, by filtering a harmonic source at the mel's pitch (SPEC 8.4).

Activations are [batch, time, channels], the layout that tensor cores take without a transpose. The input of
every convolution is zero past its row's length, so a padded row gives what it would alone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels.token2wav import token2wav_kernels_for
from duplex_model.minicpmo.nn.token2wav import stft
from duplex_model.minicpmo.nn.token2wav.config import FRAME_SAMPLES, SAMPLE_RATE, Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.layers import finite_rows, windows, zero_padding
from duplex_model.minicpmo.nn.weights import Linear, Weights

_HARMONICS = 9
_SINE_AMPLITUDE = 0.1
_VOICED_ABOVE_HZ = 10
_VOICED_NOISE, _UNVOICED_NOISE = 0.003, _SINE_AMPLITUDE / 3
_PEAK = 0.99
_SLOPE, _LAST_SLOPE = 0.1, 0.01
_STAGES = ((8, 16, 7), (5, 11, 7), (3, 7, 11))  # stride, its kernel, and the kernel of the source's block
_BLOCK_KERNELS = (3, 7, 11)
_DILATIONS = (1, 3, 5)


@dataclass(frozen=True)
class _Conv:
    weight: Tensor  # [outputs, inputs, 1, kernel], since only 2-D convolutions have a channels-last form
    bias: Tensor
    padding: int
    stride: int = 1
    dilation: int = 1
    transposed: bool = False  # the weight is then [inputs, outputs, 1, kernel]

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: int, kernel: int, dilation: int = 1) -> "_Conv":
        """A weight-normalised convolution that keeps the length."""
        weight = _channels_last(weights.take_normed(outputs, inputs, kernel))
        return cls(weight, weights.take("bias", outputs), dilation * (kernel // 2), dilation=dilation)

    def __call__(self, x: Tensor, *, biased: bool = True) -> Tensor:
        convolve = functional.conv_transpose2d if self.transposed else functional.conv2d
        result = convolve(
            x[:, None].permute(0, 3, 1, 2),
            self.weight,
            self.bias if biased else None,
            stride=(1, self.stride),
            padding=(0, self.padding),
            dilation=(1, self.dilation),
        )
        return result[:, :, 0].transpose(1, 2).contiguous()


def _channels_last(weight: Tensor) -> Tensor:
    return weight.transpose(1, 2).contiguous()[:, None].permute(0, 3, 1, 2)


def _load_pitch_conv(weights: Weights, inputs: int, outputs: int) -> Linear:
    """As a product with windows of three frames, since cuDNN is slow in fp32."""
    return Linear(weights.take_normed(outputs, inputs, 3).transpose(1, 2).flatten(1), weights.take("bias", outputs))


class _ResidualBlock:
    def __init__(self, weights: Weights, width: int, kernel: int) -> None:
        exact = weights.to(torch.float32)
        self._snake = token2wav_kernels_for(weights.device).snake
        self._layers = [
            (
                exact.take(f"activations1.{index}.alpha", width),
                _Conv.load(weights[f"convs1.{index}"], width, width, kernel, dilation),
                exact.take(f"activations2.{index}.alpha", width),
                _Conv.load(weights[f"convs2.{index}"], width, width, kernel),
            )
            for index, dilation in enumerate(_DILATIONS)
        ]
        self.bias = self._layers[-1][-1].bias.float()

    def __call__(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The result is the sum of these two and `self.bias`."""
        bias = residual = None  # not yet added to x; the next activation adds them
        for first_alpha, first, second_alpha, second in self._layers:
            inner = first(self._snake(x, bias, residual, first_alpha, lengths), biased=False)
            inner = second(self._snake(inner, first.bias, None, second_alpha, lengths), biased=False)
            x, bias, residual = inner, second.bias, x
        assert residual is not None
        return x, residual


class _Stage:
    """Raises the rate, mixes in the source at that rate, filters, and applies the next layer's leaky ReLU."""

    def __init__(self, weights: Weights, index: int, inputs: int) -> None:
        self._stride, kernel, source_kernel = _STAGES[index]
        self._last = index == len(_STAGES) - 1
        width, up, down = inputs // 2, weights[f"ups.{index}"], weights[f"source_downs.{index}"]
        weight = _channels_last(up.take_normed(inputs, width, kernel))
        padding = (kernel - self._stride) // 2
        self._up = _Conv(weight, up.take("bias", width), padding, self._stride, transposed=True)
        hop = math.prod(stride for stride, _, _ in _STAGES[index + 1 :])
        weight = _channels_last(down.take("weight", width, 2 * stft.BINS, 1 if self._last else 2 * hop))
        self._down = _Conv(weight, down.take("bias", width), hop // 2, hop)
        self._source_block = _ResidualBlock(weights[f"source_resblocks.{index}"], width, source_kernel)
        self._blocks = [
            _ResidualBlock(weights[f"resblocks.{number}"], width, size)
            for number, size in enumerate(_BLOCK_KERNELS, index * len(_BLOCK_KERNELS))
        ]
        self._leaky_sum = token2wav_kernels_for(weights.device).leaky_sum
        self._mixed_bias = self._up.bias + self._source_block.bias
        self._filtered_bias = torch.stack([block.bias for block in self._blocks]).sum(0)

    def __call__(self, x: Tensor, lengths: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self._up(x, biased=False), lengths * self._stride
        if self._last:  # a centred STFT has one frame more than it has hops
            x, lengths = torch.cat([x[:, 1:2], x], dim=1), lengths + 1
        x = self._leaky_sum([x, *self._source_block(self._down(source), lengths)], self._mixed_bias, 1, 1, lengths)
        parts = [part for block in self._blocks for part in block(x, lengths)]
        slope = _LAST_SLOPE if self._last else _SLOPE
        return self._leaky_sum(parts, self._filtered_bias, 1 / len(self._blocks), slope, lengths), lengths


class Vocoder:
    """The pitch, the source and both STFTs are in fp32 whatever the type of the weights."""

    def __init__(self, weights: Weights, config: Token2WavConfig) -> None:
        exact, width = weights.to(torch.float32), config.vocoder_width
        self._dtype = weights.dtype
        self._pitch_convs = [
            _load_pitch_conv(exact[f"f0_predictor.condnet.{2 * index}"], inputs, config.pitch_width)
            for index, inputs in enumerate([config.mel_bins, *[config.pitch_width] * 4])
        ]
        self._pitch_out = Linear.load(exact["f0_predictor.classifier"], config.pitch_width, 1)
        mix = exact.take("m_source.l_linear.weight", 1, _HARMONICS)[0]
        self._mix, self._mix_bias = mix * _SINE_AMPLITUDE, exact.take("m_source.l_linear.bias", 1)
        self._noise_gain = mix.norm()  # independent noises on the harmonics mix into one of this deviation
        self._harmonics = torch.arange(1, _HARMONICS + 1).to(weights.device)
        from_centre = torch.arange(FRAME_SAMPLES) - (FRAME_SAMPLES - 1) / 2
        self._from_centre = from_centre.view(2, -1, 1).to(weights.device)
        self._stft = stft.Stft(weights.device)
        self._in = _Conv.load(weights["conv_pre"], config.mel_bins, width, 7)
        self._stages = [_Stage(weights, index, width >> index) for index in range(len(_STAGES))]
        self._out = _Conv.load(weights["conv_post"], width >> len(_STAGES), 2 * stft.BINS, 7)

    def pitch(self, mel: Tensor, frames: Tensor) -> Tensor:
        """[batch, time, mel bins] -> f0 in Hz [batch, time], zero in the padding."""
        x = mel
        for conv in self._pitch_convs:
            x = functional.elu(conv(windows(functional.pad(zero_padding(x, frames), (0, 0, 1, 1)), 3)))
        return zero_padding(self._pitch_out(x)[..., 0].abs(), frames)

    def excite(self, f0: Tensor, noise: Tensor) -> Tensor:
        """The source signal. It has the shape of `noise` [batch, samples], which is standard Gaussian."""
        rates = f0[..., None] * self._harmonics / SAMPLE_RATE % 1  # cycles per sample: [batch, time, harmonic]
        at_centre = rates.cumsum(dim=1) * FRAME_SAMPLES % 1
        # The phase is linear between the centres of frames, and still before the first and after the last.
        between = functional.pad(rates[:, 1:], (0, 0, 1, 1))
        slopes = torch.stack([between[:, :-1], between[:, 1:]], dim=2)[:, :, :, None]  # by half of a frame
        phase = torch.addcmul(2 * math.pi * at_centre[:, :, None, None], 2 * math.pi * slopes, self._from_centre)
        tone = (phase.sin_() * self._mix).sum(dim=-1).flatten(2)
        voiced = (f0 > _VOICED_ABOVE_HZ)[..., None].float()
        deviation = (_UNVOICED_NOISE + voiced * (_VOICED_NOISE - _UNVOICED_NOISE)) * self._noise_gain
        return torch.tanh(tone * voiced + noise.view_as(tone) * deviation + self._mix_bias).flatten(1)

    def render(self, mel: Tensor, source: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the waveform [batch, samples], and which rows did not overflow."""
        samples = frames * FRAME_SAMPLES
        source = self._stft.forward(source, samples).to(self._dtype)
        x = self._in(zero_padding(mel, frames).to(self._dtype))
        x, lengths = zero_padding(functional.leaky_relu(x, _SLOPE), frames), frames
        for stage in self._stages:
            x, lengths = stage(x, lengths, source)
        x = self._out(x).float()
        magnitude, phase = x[..., : stft.BINS].exp().clamp(max=100), x[..., stft.BINS :].sin()
        spectrum = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], dim=-1)
        # The clamps would hide an infinity, so the check comes before them.
        return self._stft.inverse(spectrum, samples).clamp(-_PEAK, _PEAK), finite_rows(x, lengths)
