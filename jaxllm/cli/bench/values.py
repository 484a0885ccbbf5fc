"""The types of the benchmarks' flags."""

import json
from argparse import ArgumentTypeError
from typing import Any


def count(text: str) -> int:
    if (value := int(text)) < 0:
        raise ArgumentTypeError(f"{text} is negative")
    return value


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ArgumentTypeError(f"{text} is less than 1")
    return value


def rate(text: str) -> float:
    if not (value := float(text)) > 0:
        raise ArgumentTypeError(f"{text} is not above 0")
    return value


def ratio(text: str) -> float:
    if not 0 <= (value := float(text)) < 1:
        raise ArgumentTypeError(f"{text} is not from 0 to below 1")
    return value


def percentiles(text: str) -> list[float]:
    values = [float(word) for word in text.split(",")]
    if not all(0 <= value <= 100 for value in values):
        raise ArgumentTypeError(f"{text} is not a list of numbers from 0 to 100")
    return values


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ArgumentTypeError("each value must be NAME=VALUE")  # it may be a secret
    return name.strip(), value.strip()


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ArgumentTypeError("the value is not a JSON object")
    return value
