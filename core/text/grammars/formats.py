"""The string formats of JSON Schema, as regular expressions. Any other name is only a note, as the standard has it."""

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = rf"(?!0000)(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_SPAN = r"T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
# Brackets may stand anywhere: browsers and servers take `?a[]=1`.
_REFERENCE = rf"([A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """The pattern of an IPv6 address.

    Eight groups, of which the last two may be an IPv4 address, and `::` stands for one or more.
    """
    ways = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        ends = [f"({_GROUP}:){{0,{6 - before}}}{_GROUP}"] * (before < 7)
        ends += [f"({_GROUP}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        ways.append(f"{':'.join([_GROUP] * before)}::({'|'.join(ends)})?")
    return "|".join(ways)


FORMATS = {  # none of them takes a `<`, so none can hold a closing tag
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|(?=\d|T)(\d+Y)?(\d+M)?(\d+D)?({_SPAN})?)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_REFERENCE}",
    "uri-reference": _REFERENCE,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # pydantic's
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
}
