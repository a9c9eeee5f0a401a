"""Which addresses a caller's URL may lead to: those of the public internet, and none behind our firewall."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ISATAP_MARKS = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")

# `is_global` passes these, some of them only in older Python releases.
_NOT_PUBLIC = (
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("224.0.0.0/4"),  # multicast
    ip_network("2001::/23"),  # protocol assignments, Teredo tunnels among them
    ip_network("3fff::/20"),  # documentation
)


def is_public(address: str) -> bool:
    """Judge a numeric address. An IPv6 address that carries an IPv4 one is judged by where it ends up."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    if isinstance(parsed, IPv6Address):
        last_four = IPv4Address(parsed.packed[12:])
        if parsed.ipv4_mapped is not None or parsed in _NAT64:
            return _is_global(last_four)
        if parsed.sixtofour is not None:
            return _is_global(parsed.sixtofour)
        if parsed not in _GLOBAL_UNICAST:
            return False
        if parsed.packed[8:12] in _ISATAP_MARKS and not _is_global(last_four):
            return False
    return _is_global(parsed)


def _is_global(address: IPv4Address | IPv6Address) -> bool:
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)
