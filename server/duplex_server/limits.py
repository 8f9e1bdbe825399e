"""The limits on what a client may ask of the server.

docs/reference/limits.md is generated from this file. A comment on a line of its own is a heading there, and the comment
after a constant is its row: what is limited, and then what happens beyond the limit.
"""

from duplex_model.history import MOST_CHARACTERS, MOST_ITEMS

# Messages
MESSAGE_BYTES = 16 * 2**20  # One message or HTTP body, which is 196 s of audio. `message_too_large`, or 413
SOCKET_MESSAGE_BYTES = 2 * MESSAGE_BYTES  # A message that is still read, so as to refuse it. Close code 1009, no event
BYTES_PER_S = 8 * 2**20  # A call's input, and a key's messages of over 1 MiB, after a burst. Read more slowly
TEXT_BYTES_PER_S = 2**19  # A key's events of over 8 KiB without audio or frames, after a burst. Read more slowly
EVENTS_PER_S = 500  # A call's events, except those with 2 ms of audio or more. `too_many_events`
EVENT_BURST = 1000  # Events that may come at once, before that rate applies. `too_many_events`
EARLY_BYTES = 2**20  # Input from a caller in the queue. The rest is read once the call has a slot
LARGE_MESSAGES = 8  # Messages of over 1 MiB that a front end reads at once for one key's calls. Others wait
LARGE_MESSAGE_S = 20  # The time to send such a message, if others are waiting. The connection is closed
JSON_DEPTH = 16  # Levels of JSON. `invalid_json`, or 400
JSON_TOKENS = 10_000  # Strings, brackets and commas in JSON, or about 1,100 chat messages. `invalid_json`, or 400
JSON_ESCAPES = 400_000  # Backslashes in JSON, since some encoders escape each / in base64. `invalid_json`, or 400

# A call's content
FRAMES_PER_MESSAGE = 8  # Frames in one message. A warning, and the audio is kept
SLICES_PER_FRAME = 9  # Slices of one frame. A warning, and the audio is kept
PROMPT_CHARACTERS = 65_536  # A system prompt, the tools as JSON, a tool's result or an OpenAI item. It is refused
TEXT_CHARACTERS = 4096  # Typed text or a reply's instructions, in the native protocol. `bad_text`
HISTORY_ITEMS = MOST_ITEMS  # Messages of an earlier conversation that a call starts from. `invalid_request`
HISTORY_CHARACTERS = MOST_CHARACTERS  # Those messages together. `invalid_request`
TOOLS = 64  # Tools of one call. `invalid_request`
OPEN_TOOL_CALLS = 32  # Tool calls that can still get a result. `unknown_tool_call` for an older one
TOOL_PASSES = 4  # MiniCPM-o's tool passes, and out-of-band responses, that run at once. Others wait
OUT_OF_BAND_RESPONSES = 4  # Those that one call has open. `too_many_responses`
SETTINGS = 64  # Settings of one call. `invalid_request`
SETTING_CHARACTERS = 1024  # A setting's value. `invalid_request`
NAME_CHARACTERS = 128  # A setting's name, an id, or a reason for hanging up. It is refused, but a reason is cut

# Connections
CONNECTIONS = 4096  # A front end's connections, if `ulimit -n` allows. An anonymous one is closed, or else the new one
ANONYMOUS_CONNECTIONS = 1024  # Those that have shown no key. The oldest from the address with the most is closed
ANONYMOUS_BYTES = 32 * 2**20  # Their input together, of which each counts 256 KiB at most. The largest is closed
ANONYMOUS_TURNS_PER_S = 200  # Their requests or slices of input, after each one's first four. They are read more slowly
ANONYMOUS_TURN_BURST = 1000  # Those that may come at once, before that rate applies. They are read more slowly
HEADER_BYTES = 2**15  # A request's headers while they are unfinished. 400
HEADER_LINES = 128  # Lines in them. 400
REQUEST_TIMEOUT_S = 10  # The time for a TLS handshake, and to send a request's headers. The connection is closed
QUEUE_TIMEOUT_S = 120.0  # The wait for a slot. `queue_full`, or 429
START_TIMEOUT_S = 30.0  # From getting a slot to `session.init`. `init_timeout`
SEND_TIMEOUT_S = 30.0  # A client that does not read, from when the buffers fill. `slow_reader`
PING_INTERVAL_S = 20.0  # The time between the server's pings
PING_TIMEOUT_S = 60.0  # The wait for a pong, unless the client's input is being held back. The call ends
TOKEN_SECONDS = 600  # A token's default lifetime. `unauthorized`
LONGEST_TOKEN_SECONDS = 7200  # The longest lifetime that a token may be given. 400
TOKEN_SESSION_BYTES = 2**14  # The session, agent and metadata that a token carries, as JSON. 400
WRONG_KEYS_PER_S = 10  # Wrong keys that a front end answers. Others wait, and so do weak keys that are right
WRONG_KEY_BURST = 20  # Wrong keys that may come at once, before that rate applies. Others wait
WAITING_KEYS = 100  # Requests that wait for that. The address with the most gets `too_many_wrong_keys`, or 429

# Pausing and resuming
PAUSE_TIMEOUT_S = 300.0  # A pause. `pause_timeout`
RESUME_TIMEOUT_S = 30.0  # A lost connection, with the extension `resume`. The call ends
RESUME_BYTES = 4096  # A request to resume. `resume_failed`
QUIET_S = 1.5  # The time without a message from a client that sends `session.ack`. Its reply is held
BACKLOG_BYTES = 2**20  # Events that are buffered for a resume. `events_lost`
REPEATED_SPEECH_S = 3.0  # Speech that is sent again after a resume. Older speech is dropped

# WebRTC
WEBRTC_CONNECT_SECONDS = 10  # From the answer to a connection. The call ends, and its slot and port are free
ICE_SERVER_SECONDS = 2  # For a STUN or TURN server to answer. The server goes on without it, and logs why
TURN_CREDENTIAL_SECONDS = 3600  # In which a caller can begin to use the TURN server
WEBRTC_UNJOINED_OFFERS = 32  # A key's native offers at a front end, until their first message. Others wait
WEBRTC_OFFER_WAIT_SECONDS = 2  # That wait. 429 `key_limit`
WEBRTC_BYTES_PER_S = 600_000  # A caller's packets, each counted as 1,000 bytes at least. The rest are dropped
WEBRTC_EVENT_BYTES = 4 * 2**20  # One event, or all that wait in either direction. The call ends

# Backends and agents
SIDEBANDS = 4  # Sideband connections of one call. `invalid_request`
SIDEBAND_BYTES = 4 * 2**20  # Events that a sideband has yet to read. It is closed, and the call goes on
STREAM_TOKEN_SECONDS = 30  # From a telephone provider's request to its stream. The stream is refused
TRANSCRIPT_SECONDS = 300  # How long a transcript can be fetched after its call. 404
TRANSCRIPT_BYTES = 64 * 2**20  # All those transcripts. The key that holds the most loses its oldest
TOOL_RESULT_BYTES = 2**16  # The answer of an agent's tool. The model reads only its start
TOOL_ROUNDS = 5  # Rounds of an agent's tools without a word from the caller. The next reply has no tools
REMINDERS = 2  # An agent's reminders in a row. It then stays silent until the call is idle for too long
WEBHOOK_TIMEOUT_S = 10  # One attempt to deliver a webhook. It is tried again
WEBHOOK_BYTES = 64 * 2**20  # Webhooks that wait for another attempt. The address with the most loses its oldest

# Chats, files and voices
MEDIA_SECONDS = 300  # One clip or video, and all the audio of a chat. 400, or `bad_chat`
MEDIA_TIMEOUT_S = 30.0  # The CPU time to decode one file. 400, or `bad_chat`
MEDIA_MEMORY_BYTES = 512 * 2**20  # The memory to decode one file, on Linux. 400, or `bad_chat`
PICTURE_SIDE = 2048  # Pixels on a picture's longer side. It is scaled down
CHAT_FILES = 64  # Files in a chat. 400, or `bad_chat`
CHAT_DECODING_S = 60.0  # The time to decode all of a chat's files. 400, or `bad_chat`
CHAT_PICTURE_BYTES = 64 * 2**20  # A chat's pictures, after conversion. 400, or `bad_chat`
SPEECH_CHARACTERS = 4096  # The text of a request for speech. 400
STOPS = 16  # Strings in `stop`. 400
STOP_CHARACTERS = 256  # One string in `stop`. 400
VOICES = 100  # Stored voices of one key. 400
BODY_TIMEOUT_S = 60.0  # The time to send an HTTP body. 408
SMALL_BODY_BYTES = 2**17  # A token request, a WebRTC offer, and a body that the next limit never refuses. 413
ALL_BODIES_BYTES = 32 * MESSAGE_BYTES  # All bodies in progress (32 MiB a front end at least), half for one key. 429
