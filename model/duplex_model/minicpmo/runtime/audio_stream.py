"""Sound to embeddings, for a live stream and for a whole clip (SPEC 3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.minicpmo.cache.pages import Pages
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT, AudioConfig
from duplex_model.minicpmo.processing.mel import BLOCK_FRAMES, OVERLAP_FRAMES, UNIT_FRAMES, MelStream, clip_mel
from duplex_model.minicpmo.runtime.audio import Block, Hear, Heard
from duplex_model.minicpmo.runtime.stages import Job, take_rows
from duplex_model.speech.mel import HOP_SAMPLES, Spectrogram

_CLIP_SAMPLES = 30 * INPUT_RATE


@dataclass
class Hearing:
    """A call's mel stream and encoder cache."""

    config: AudioConfig
    stream: MelStream
    pages: Pages

    async def hear(self, job: Job, second: Samples, *, trim: bool = True) -> Tensor:
        """Without `trim`, the overlaps with the seconds around it are attended to and cached as well (P11)."""
        overlaps = self.stream.units > 0
        self.stream, mel = self.stream.advance(second)
        block = Block(mel, overlaps) if trim else Block(mel, False, len(mel) // 2)
        (heard,) = await job.run(job.runtime.audio, Hear(self.pages, [block]))
        # The reference empties the cache when the next block would reach its end. That is known already.
        if len(self.pages) + BLOCK_FRAMES // 2 >= self.config.positions:
            self.pages.clear()
            job.runtime.trims["audio_encoder"] += 1
        job.keep(mel=torch.from_numpy(mel), encoder_out=heard.states, audio_embeds=heard.embeddings)
        return heard.embeddings

    def fork(self) -> "Hearing":
        return Hearing(self.config, self.stream, self.pages.fork())


def clip_embeddings(samples: int, config: AudioConfig) -> int:
    """How many a clip gives."""
    lengths = [_CLIP_SAMPLES] * (samples // _CLIP_SAMPLES) + [samples % _CLIP_SAMPLES]
    return sum((-(-length // HOP_SAMPLES) + 1) // 2 // config.pool_step for length in lengths)


async def hear_clips(job: Job, clips: Sequence[Samples], config: AudioConfig) -> list[list[Tensor]]:
    """Each second sees itself and those before it, which is what the streaming stage computes.

    The clips of one request are padded to the longest, and a shorter one's last second attends to that padding (P9).
    """
    mels = [[clip_mel(piece, config.mel_bins) for piece in _pieces(clip)] for clip in clips]
    longest = max((len(mel) for pieces in mels for mel in pieces), default=0)
    joined = []
    for pieces in mels:
        embeddings = []
        for mel in pieces:
            padded, positions = np.pad(mel, ((0, longest - len(mel)), (0, 0))), (len(mel) + 1) // 2
            attended = min(-(-positions // POSITIONS_PER_UNIT) * POSITIONS_PER_UNIT, (longest + 1) // 2, len(mel))
            heard = await _hear_blocks(job, [[block] for block in _blocks(padded, attended)])
            embeddings += _kept(job, mel, heard, config)
        joined.append(embeddings)
    return joined


async def hear_at_once(job: Job, clip: Samples, config: AudioConfig) -> list[Tensor]:
    """Every part of up to 30 s sees all the others."""
    embeddings = []
    for piece in _pieces(clip):
        mel = clip_mel(piece, config.mel_bins)
        embeddings += _kept(job, mel, await _hear_blocks(job, [_blocks(mel, (len(mel) + 1) // 2)]), config)
    return embeddings


def _pieces(clip: Samples) -> list[Samples]:
    return [clip[start : start + _CLIP_SAMPLES] for start in range(0, len(clip), _CLIP_SAMPLES)]


def _blocks(mel: Spectrogram, positions: int) -> list[Block]:
    return [
        Block(
            mel[max(0, 2 * first - OVERLAP_FRAMES) : 2 * first + UNIT_FRAMES + OVERLAP_FRAMES],
            first > 0,
            min(POSITIONS_PER_UNIT, positions - first),
        )
        for first in range(0, positions, POSITIONS_PER_UNIT)
    ]


async def _hear_blocks(job: Job, groups: Sequence[Sequence[Block]]) -> list[Heard]:
    pages = job.runtime.audio.pool.new()
    try:
        return [heard for blocks in groups for heard in await job.run(job.runtime.audio, Hear(pages, blocks))]
    finally:
        pages.clear()


def _kept(job: Job, mel: Spectrogram, heard: Sequence[Heard], config: AudioConfig) -> list[Tensor]:
    """The embeddings of `mel` itself, without those of any padding."""
    positions = (len(mel) + 1) // 2
    embeddings = take_rows([each.embeddings for each in heard], positions // config.pool_step)
    if job.runtime.trace:
        states = torch.cat([each.states for each in heard])[:positions]
        job.keep(
            mel=torch.from_numpy(mel), encoder_out=states, audio_embeds=torch.cat(embeddings) if embeddings else None
        )
    return embeddings
