"""Whether a few words, in English or Chinese, are more than a listener's "mm-hm"."""

import re

from duplex_model.speech.recognition import Glimpse
from duplex_server.turn_taking.settings import Sensitivity


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMANDS = _words("stop wait hold hang pause cancel enough quiet silence shut shush hush halt skip 停 等 别 別 闭 閉")
# These open a question or an objection, so what follows need not be waited for.
_OPENERS = _words("""
    no not nope never don't wrong sorry excuse pardon actually but hey hello listen please let let's just
    what what's why how who where when which can can't could would will did does tell say give want need repeat
    不 什 为 為 怎 谁 誰 哪 请 請 但 可
""")
_BACKCHANNELS = _words("""
    yeah yea yes yep yup ya yah okay ok kay right alright all sure see got gotcha cool nice good great fine fair
    wow whoa really true exactly indeed totally absolutely definitely certainly interesting interest makes make sense
    go on of course know understand understood agree sounds amazing awesome perfect lovely neat thanks thank bye
    i i'm you it it's that that's is a the and so well very too my
    嗯 恩 哦 噢 喔 啊 呃 哈 对 對 好 是 的 行 了 呀 吧 明 白 知 道 没 沒 错 錯 真 这 這 样 樣
""")
_IDIOMS = re.compile(r"\b(?:no way|no kidding|not bad|how (?:nice|lovely|interesting))\b|不错|不錯|可以")
_MURMUR = re.compile(r"[aeou]*[hmn]+(?:[aeou]+[hmn]*)?|[aeou]+|er+m*")  # mm, mhm, uh, huh, aha, ooh
_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+(?:'\w+)?")

# The least confidence at which unknown words count: murmurs and coughs are heard as words too, but doubtfully.
_SURE = {"low": -0.5, "normal": -0.8, "high": -1.3}
_LIKELY = -1.6


def interrupts(glimpse: Glimpse, sensitivity: Sensitivity, *, finished: bool) -> bool:
    """Unless the speech has `finished`, its last word may be cut short and so misheard."""
    said = dict.fromkeys(_WORD.findall(_IDIOMS.sub(" ", glimpse.text.lower().replace("\u2019", "'"))))
    if glimpse.confidence > _LIKELY and not _COMMANDS.isdisjoint(said):
        return True
    if glimpse.confidence > _LIKELY and sensitivity != "low" and not _OPENERS.isdisjoint(said):
        return True
    telling = [word for word in said if word in _OPENERS or not (word in _BACKCHANNELS or _MURMUR.fullmatch(word))]
    needed = (1 if finished else 2) + (sensitivity == "low")
    return glimpse.confidence > _SURE[sensitivity] and len(telling) >= needed
