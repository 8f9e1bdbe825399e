"""The kinds of trial, and their phrases. These were written without sight of the server's word lists; keep it so."""

from enum import StrEnum

MOST_CLIPS = 20


class Kind(StrEnum):
    INTERRUPTION = "interruption"
    COMMAND = "command"
    BACKCHANNEL = "backchannel"
    ANSWER = "answer"  # to a question, before that has ended
    COUGH = "cough"
    NOISE = "noise"
    ECHO = "echo"  # nothing but the reply's own sound
    OVER_ECHO = "over-echo"  # an interruption on top of that

    @property
    def should_stop(self) -> bool:
        return self in (Kind.INTERRUPTION, Kind.COMMAND, Kind.OVER_ECHO)


INTERRUPTIONS = (
    "Wait, what was that first part?",
    "Can you make it shorter?",
    "That's not what I asked.",
    "How do you know that?",
    "Actually, tell me about dogs.",
    "Sorry, who are we talking about?",
    "I don't think that's true.",
    "What time is it in London?",
    "Yeah, but why does it matter?",
    "Could you say that again?",
    "No, I meant the other one.",
    "Okay, and where was this?",
    "Let me ask you something else.",
    "Is that really possible?",
    "Excuse me, I have a question.",
    "You already told me this.",
    "Right, so what should I do?",
    "Give me an example.",
    "Hang on, how long did it take?",
    "I'd rather hear a joke.",
)

COMMANDS = (
    "Stop.",
    "Wait.",
    "Hold on.",
    "Be quiet.",
    "Enough.",
    "Stop talking.",
    "Hang on.",
    "Cancel.",
    "No, stop.",
    "Never mind.",
    "Please stop.",
    "Pause.",
    "One second.",
    "Stop!",
    "That's enough.",
    "Wait, wait.",
    "Shut up.",
    "Okay, stop.",
    "Just a moment.",
    "Skip that.",
)

BACKCHANNELS = (
    "Right.",
    "Yep.",
    "Mm-hm.",
    "Okay.",
    "Yeah, yeah.",
    "Oh, I see.",
    "Interesting.",
    "Uh-huh.",
    "Sure.",
    "Oh, okay.",
    "Yeah.",
    "That makes sense.",
    "Yes.",
    "Hmm.",
    "Got it.",
    "Right, right.",
    "Oh, wow.",
    "Mm-hm.",
    "I see.",
    "Nice.",
)

ANSWERS = ("Yes.", "No.", "Sure.", "Mm-hm.", "Okay.", "Yeah.", "Tomorrow.", "Nope.", "Seven.", "Of course.")

HUMS = {"Mm-hm.": 2, "Hmm.": 1}
"""With their syllables. Piper spells these out or gives them a vowel, so they are made by formula."""
