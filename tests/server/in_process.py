"""The real server in the test's own process and loop, on an engine and a recogniser that the test supplies."""

import asyncio
from functools import cache

from duplex_model.speech.partial_transcript import PartialTranscript, words_of
from duplex_server.auth.access import Access
from duplex_server.coordinator.recognisers import RecogniserInfo, RecogniserPool
from duplex_server.frontend.front_end import FrontEndConfig
from duplex_server.options import ServerOptions
from duplex_server.server import Server
from duplex_server.turn_taking.audio_input import AudioModels
from tests.model.cascade.stand_ins import as_recognised

audio_models = cache(AudioModels.load)


class ScriptedRecogniser:
    """Hears `text` in anything. None stands for a recogniser that has failed."""

    def __init__(self, text):
        self.text = text

    def transcribe_partial(self, samples, language):
        if self.text is None:
            return None
        words = words_of([(self.text, 0.9)])
        return PartialTranscript(words, words[:1])

    def transcribe(self, samples, language):
        return self.text


class SpeechModels:
    """The real detector and canceller unless `audio` replaces them, and a recogniser that takes `delay_s`."""

    def __init__(self, recogniser, delay_s=0.1, audio=None):
        self.recogniser, self.delay_s, self.audio = recogniser, delay_s, audio or audio_models()
        self.ready = asyncio.Event()
        self.ready.set()

    async def call(self, method, *arguments):
        await asyncio.sleep(self.delay_s)
        if method == "recognise":
            return as_recognised(self.recogniser.transcribe(*arguments))
        return getattr(self.recogniser, method)(*arguments)

    def usage(self):
        return 0, 0


class InProcess(Server):
    """It has no port and no child process. Without `models` it cannot detect speech."""

    def __init__(self, engine=None, models=None, **options):
        options = ServerOptions(**options)
        super().__init__(FrontEndConfig(options, Access(options), None), None, None)
        self.sessions, self.context = self.front_ends.local.sessions, self.front_ends.local.context
        self.admission = self.coordinator.admission
        if engine:
            self.use_engine(engine)
        if models:
            self.use_models(models)

    def use_engine(self, engine):
        self.context.engine = engine
        self.coordinator.open(engine.info)

    def use_models(self, models):
        self.context.audio_models = models.audio
        if models.recogniser:
            self.context.recogniser = RecogniserInfo("scripted", frozenset(("en", "zh")))
            self.coordinator.recognisers = RecogniserPool([models], self.context.recogniser)

    async def metric(self, name):
        lines = (await self.coordinator.metrics_text()).decode().splitlines()
        return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"duplex_{name} "))
