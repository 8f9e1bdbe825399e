"""What one caller may ask of the server. docs/operations.md lists the same figures."""

MESSAGE_BYTES = 16 * 2**20  # a little over three minutes of audio
# Up to this size a message is still read, so that its refusal can be a typed event.
SOCKET_MESSAGE_BYTES = 2 * MESSAGE_BYTES
BYTES_PER_S = 8 * 2**20  # that are read from one caller; a hundred times live sound
EVENTS_PER_S = 500  # an AudioWorklet that sends every block makes 375
EVENT_BURST = 1000
EARLY_BYTES = 2**20  # that are read from a caller who waits for a slot
CONNECTIONS = 4096
JSON_DEPTH = 16
JSON_TOKENS = 10_000
JSON_ESCAPES = 400_000  # some encoders escape each / in base64
FRAMES_PER_MESSAGE = 8
SLICES_PER_FRAME = 9
PROMPT_CHARACTERS = 65_536
TEXT_CHARACTERS = 4096  # of one typed message
TOOLS = 64
OPEN_TOOL_CALLS = 32  # whose results a call still takes
TOOL_PASSES = 4  # at once, of all calls together
SETTINGS = 64
SETTING_CHARACTERS = 1024
NAME_CHARACTERS = 128  # of an input id, a setting's name or a reason for hanging up

REQUEST_TIMEOUT_S = 10  # for a connection to begin its request, headers and all
QUEUE_TIMEOUT_S = 120.0
TOKEN_SECONDS = 600  # by default
LONGEST_TOKEN_SECONDS = 7200
START_TIMEOUT_S = 30.0  # from admission to the request that starts the call
SEND_TIMEOUT_S = 30.0  # for a caller who has stopped reading
PAUSE_TIMEOUT_S = 300.0
RESUME_TIMEOUT_S = 30.0
QUIET_S = 1.5  # without a message from a caller who acknowledges each second, their reply is held
BACKLOG_BYTES = 2**20  # of events that are kept for a caller who may resume
REPEATED_SPEECH_S = 3.0  # more than can leave before a quiet caller's reply is held
PING_INTERVAL_S = 20.0
PING_TIMEOUT_S = 60.0  # generous, because the answer waits behind input that is held back

MEDIA_SECONDS = 300  # of one clip or video, and of all the sound in a chat
MEDIA_TIMEOUT_S = 30.0  # to decode one file
PICTURE_SIDE = 2048  # a larger picture is scaled down to this
CHAT_FILES = 64
CHAT_DECODING_S = 60.0
CHAT_PICTURE_BYTES = 64 * 2**20  # once they are converted
STOPS = 16
STOP_CHARACTERS = 256
VOICES = 100  # of one owner
BODY_TIMEOUT_S = 60.0
SMALL_BODY_BYTES = 2**17  # always taken, and the most for a token's request
ALL_BODIES_BYTES = 32 * MESSAGE_BYTES  # of the requests that are under way
