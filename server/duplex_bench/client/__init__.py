"""An asyncio client of `/v1/realtime`. The names here are public, and the modules below are not."""

from duplex_bench.client.call import Call as Call
from duplex_bench.client.call import connect as connect
from duplex_bench.client.events import Audio as Audio
from duplex_bench.client.events import Duck as Duck
from duplex_bench.client.events import Event as Event
from duplex_bench.client.events import Flush as Flush
from duplex_bench.client.events import Lead as Lead
from duplex_bench.client.events import Notice as Notice
from duplex_bench.client.events import Paused as Paused
from duplex_bench.client.events import Queued as Queued
from duplex_bench.client.events import Resumed as Resumed
from duplex_bench.client.events import Text as Text
from duplex_bench.client.events import ToolCall as ToolCall
from duplex_bench.client.events import Transcript as Transcript
from duplex_bench.client.events import Truncated as Truncated
from duplex_bench.client.events import TurnEnd as TurnEnd
from duplex_bench.client.events import Unduck as Unduck
from duplex_bench.client.events import UnitDone as UnitDone
from duplex_bench.client.events import Unpaused as Unpaused
from duplex_bench.errors import CallFailedError as CallFailedError
from duplex_bench.errors import CallRefusedError as CallRefusedError
