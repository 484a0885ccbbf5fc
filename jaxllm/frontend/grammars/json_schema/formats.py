"""The string formats that are enforced."""

# llguidance's own would let through 29 February of any year, the year 0 and a 61st second, which
# pydantic and most other readers refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_UP_TO_28TH = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
_DAY = f"(?:{_UP_TO_28TH}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"


def _uuid(version: str, variant: str) -> str:
    digit = "[0-9a-fA-F]"
    return f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}$"


def _base64(last_two: str) -> str:
    """Return a regex for padded base64 with no stray final bits, which strict readers refuse."""
    digit = f"[A-Za-z0-9{last_two}]"
    return f"^(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?$"


# Each with its pattern, or None if it is left to llguidance.
FORMATS: dict[str, str | None] = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "uuid": _uuid("[0-9a-fA-F]", "[0-9a-fA-F]"),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(("base64", "byte"), _base64("+/")),  # pydantic's name, and OpenAPI's
    "base64url": _base64("_-"),
    **dict.fromkeys(("duration", "email", "hostname", "ipv4", "ipv6", "uri")),
}
