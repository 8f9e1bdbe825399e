"""Reads a multipart form that is in memory."""

from typing import Any, NamedTuple

from duplex_server.api.errors import ApiError

_MOST_PARTS = 256


class FormPart(NamedTuple):
    name: str
    data: bytes
    is_file: bool


def form_parts(content_type: str, body: bytes, how_to_send: str) -> list[FormPart]:
    from python_multipart import create_form_parser

    parts: list[Any] = []

    def keep(part: object) -> None:
        parts.append(part)
        if len(parts) > _MOST_PARTS:
            raise ApiError(400, "invalid_request", f"The form is over the limit of {_MOST_PARTS} parts.")

    try:
        headers = {"Content-Type": content_type.encode()}
        parser = create_form_parser(headers, keep, keep, {"MAX_MEMORY_FILE_SIZE": len(body)})
        parser.write(body)
        parser.finalize()
    except ValueError:
        raise ApiError(400, "invalid_request", f"The form is damaged. {how_to_send}") from None
    return list(map(_read, parts))


def _read(part: Any) -> FormPart:
    is_file = hasattr(part, "file_object")
    data = part.file_object.getvalue() if is_file else part.value
    return FormPart((part.field_name or b"").decode(errors="replace"), data or b"", is_file)
