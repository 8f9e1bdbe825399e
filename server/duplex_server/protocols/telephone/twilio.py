"""Twilio's signed requests, TwiML and Media Streams, as a `Provider`."""

import base64
import hmac
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import quoteattr

from duplex_server.errors import MalformedError
from duplex_server.protocols.telephone import provider
from duplex_server.protocols.wire_json import Json, base64_bytes, base64_text

SECRET_OPTION = "twilio_auth_token"
ANSWER_TYPE = "text/xml"
BUSY = '<Response><Reject reason="busy"/></Response>'


def is_signed(secret: str, url: str, headers: Mapping[str, str], form: Sequence[tuple[str, str]]) -> bool:
    digest = "sha256" if "HMAC_SHA256" in headers.get("x-twilio-webhooks-signature-settings", "").upper() else "sha1"
    signed = url + "".join(name + value for name, value in sorted(set(form)))
    signature = base64.b64encode(hmac.digest(secret.encode(), signed.encode(), digest))
    return hmac.compare_digest(signature, headers.get("x-twilio-signature", "").encode())


def incoming_call(form: Mapping[str, str]) -> provider.IncomingCall:
    return provider.IncomingCall(form.get("CallSid", ""), form.get("From", ""), form.get("To", ""))


def answer(stream_url: str) -> str:
    return f"<Response><Connect><Stream url={quoteattr(stream_url)}/></Connect><Hangup/></Response>"


def read(message: Json) -> provider.StreamEvent | None:
    match message:
        case {"event": "media", "media": {"payload": payload}}:
            return provider.Media(base64_bytes(payload, "media.payload"))
        case {"event": "mark", "mark": {"name": str(name)}}:
            return provider.MarkReached(name)
        case {"event": "dtmf", "dtmf": {"digit": str(key)}}:
            return provider.KeyPressed(key)
        case {"event": "start", "start": {"streamSid": str(stream_id)}}:
            return provider.StreamStarted(stream_id)
        case {"event": "stop"}:
            return provider.StreamStopped()
        case {"event": "media" | "mark" | "dtmf" | "start" as kind}:
            raise MalformedError("invalid_field", f"A {kind} message lacks its fields.")
    return None


def media(stream_id: str, data: bytes) -> Json:
    return {"event": "media", "streamSid": stream_id, "media": {"payload": base64_text(data)}}


def mark(stream_id: str, name: str) -> Json:
    return {"event": "mark", "streamSid": stream_id, "mark": {"name": name}}


def clear(stream_id: str) -> Json:
    return {"event": "clear", "streamSid": stream_id}
