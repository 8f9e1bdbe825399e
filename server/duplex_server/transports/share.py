"""What `--share` shows, so that a phone on the same network can join."""

import io
import ipaddress
import socket
import sys

import psutil

from duplex_model.errors import StartupError

_VIRTUAL = ("docker", "br-", "veth", "virbr", "vmnet", "cni", "flannel", "tun", "utun", "wg")


def reachable_addresses(bound: str) -> list[str]:
    """Where others can reach a socket that is bound to `bound`, the likeliest first."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return [bound]
    family, links = socket.AF_INET6 if ":" in bound else socket.AF_INET, psutil.net_if_stats()
    found = [
        (name.startswith(_VIRTUAL), not address.is_private, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family and name in links and links[name].isup
        if not ((address := ipaddress.ip_address(each.address)).is_loopback or address.is_link_local)
    ]
    if not found:
        raise StartupError("This machine is on no network to share with.", "Connect it, or leave out --share.")
    return [address for *_, address in sorted(found)]


def invitation(urls: list[str], key: str) -> str:
    """The key is in the link's fragment, which a browser sends to no server and puts in no referrer."""
    import segno

    first, *others = (f"{url}/#key={key}" for url in urls)
    code = io.StringIO()
    # Half blocks make the code small enough for one screen, but only a Unicode terminal has them.
    segno.make(first, error="l").terminal(code, compact=sys.stdout.encoding.lower().startswith("utf"), border=2)
    lines = ["", code.getvalue(), f"Scan this, or open {first}", *(f"  or {url}" for url in others)]
    return "\n".join([*lines, "Anyone with the link can place calls until the server stops."])
