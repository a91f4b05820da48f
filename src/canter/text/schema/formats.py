"""String formats, as patterns. Each allows only what both its standard and pydantic accept."""

_HEX = "[0-9a-fA-F]"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
LOCAL_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?"
_TIME = f"{LOCAL_TIME}(Z|[+-]{_HOUR})"

_FEW, _MANY = "[0-9]{1,5}", "[0-9]{1,8}"  # so that the sum fits a `timedelta`
_CLOCK = f"T({_FEW}H({_FEW}M({_MANY}S)?)?|{_FEW}M({_MANY}S)?|{_MANY}S)"
_DURATION = f"P(({_FEW}Y({_FEW}M({_MANY}D)?)?|{_FEW}M({_MANY}D)?|{_MANY}D)({_CLOCK})?|{_CLOCK}|{_FEW}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED})"
_IPV4_INTERFACE = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"

# A host whose last label is a number would be read as an address.
_HOST = rf"(([a-zA-Z0-9_-]+\.)*[a-zA-Z][a-zA-Z0-9_-]*|{_IPV4}|\[{_IPV6}\])"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_SAFE = rf"[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}}"
_SEGMENT = f"({_SAFE}|[:@])"
_QUERY = rf"(\?({_SEGMENT}|[/?])*)?(#({_SEGMENT}|[/?])*)?"
_PATH = f"(/{_SEGMENT}*)*"
_USER = f"([a-zA-Z0-9._~!$&'()*+;=:-]|%{_HEX}{{2}})+"  # a comma would begin another host
AFTER_SCHEME = f"://({_USER}@)?{_HOST}(:{_PORT})?{_PATH}{_QUERY}"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_URI = f"({_SCHEME}{AFTER_SCHEME}|(file:///|{_SCHEME}:/?){_SEGMENT}+{_PATH}{_QUERY})"
_RELATIVE = f"(/?({_SAFE})+{_PATH}|/)?{_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


PATTERNS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    "duration": _DURATION,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("uri", "url", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE}"),
    "multi-host-uri": f"{_SCHEME}{AFTER_SCHEME}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
# llguidance has these itself.
BUILT_IN = {"email": "email", "idn-email": "email", "hostname": "hostname", "idn-hostname": "hostname"}
# These say how a string is used or kept, or are meant for numbers.
ANY_TEXT = {"binary", "password", "path", "file-path", "directory-path", "int32", "int64", "float", "double"}
