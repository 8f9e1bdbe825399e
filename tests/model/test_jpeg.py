import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplex_model.errors import BadInputError
from duplex_model.jpeg import check_scans


def progressive(empty_scans=0, mode="RGB", **options):
    Image.effect_noise((64, 48), 60).convert(mode).save(file := io.BytesIO(), "JPEG", progressive=True, **options)
    data = file.getvalue()
    start = data.rindex(b"\xff\xda")
    return data[:-2] + data[start : start + 2 + int.from_bytes(data[start + 2 : start + 4])] * empty_scans + data[-2:]


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_only_the_pictures_own_scans_count(mode):
    lookalike = b"\xff\xda\x00\x02" * 100
    check_scans(progressive(0, mode, comment=lookalike, restart_marker_blocks=1) + lookalike, "It")
    for data in (progressive(40, mode), b"\xff\xd8\xff\xd9" + progressive(40, mode)):
        with pytest.raises(BadInputError, match="limit of 32 scans"):
            check_scans(data, "It")


@given(st.lists(st.sampled_from([b"\xff", b"\xda", b"\xd9", b"\xfe", b"\x00", b"\x02"]), max_size=200))
def test_any_bytes_pass_or_are_refused(pieces):
    with suppress(BadInputError):
        assert check_scans(b"\xff\xd8" + b"".join(pieces), "It") is None
