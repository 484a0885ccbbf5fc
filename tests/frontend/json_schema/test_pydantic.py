"""pydantic must accept whatever the grammar of one of its models allows."""

import enum
import json
import random
from datetime import date, datetime, time
from ipaddress import IPv4Address
from typing import Annotated, Literal
from uuid import UUID

import pytest
from openai import pydantic_function_tool
from pydantic import (
    UUID1,
    UUID4,
    Base64Bytes,
    Base64UrlBytes,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    create_model,
)

from tests.frontend.json_schema.support import allows, compiled, matcher_of, random_text
from tests.frontend.tools.support import planned


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Lit(BaseModel):
    op: Literal["lit"]
    value: bool


class Not(BaseModel):
    inner: "Expression"
    op: Literal["not"]


class Page[T](BaseModel):
    items: list[T]


class Größe(enum.IntEnum):
    SMALL = 1
    HUGE = 1180591620717411303


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    size: Größe = Field(description="Beside a $ref")


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Expression = Annotated[Lit | Not, Field(discriminator="op")]
Not.model_rebuild()

KINDS = {
    "tags with defaults": (Pet, Dog()),
    "optional union": (list[Pet | None], [Cat(), None]),
    "recursive union": (Expression, Not(op="not", inner=Lit(op="lit", value=True))),
    "generic": (Page[Page[int]], {"items": [{"items": [1]}]}),
    "long enum": (Closed, {"size": Größe.HUGE}),
    "date": (date, "2024-02-29"),
    "times": (tuple[datetime, time], ["2000-02-29T23:59:59Z", "01:02:03Z"]),
    "addresses": (tuple[UUID, IPv4Address], [UUID(int=1), "10.0.0.1"]),
    "versions of uuid": (tuple[UUID1, UUID4], [UUID(int=1, version=1), UUID(int=1, version=4)]),
    "base64": (tuple[Base64Bytes, Base64UrlBytes], ["+/8=", "-_8="]),
    "keys by date": (dict[date, bool], {"2024-01-31": True}),
    "keys by uuid": (dict[UUID, bool], {UUID(int=1): True}),
    "keys by pattern": (dict[Annotated[str, StringConstraints(pattern="^k")], int], {"k1": 1}),
    "short keys": (dict[Annotated[str, StringConstraints(max_length=2)], int], {"ab": 1}),
    "small fraction": (Annotated[float, Field(gt=0, le=0.25)], 0.2),
    "int64": (Annotated[int, Field(ge=-(2**63), lt=2**63)], 2**63 - 1),
}


@pytest.mark.parametrize(("kind", "example"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("as_tool", [False, True])
def test_every_answer_is_accepted_and_an_ordinary_one_is_allowed(kind, example, as_tool):
    model = create_model("Model", v=(kind, ...))
    if as_tool:
        tools = [pydantic_function_tool(model)]
        matcher = compiled(planned(tools=tools, tool_choice=tools[0])[0].structured_outputs)
    else:
        matcher = matcher_of(model)
    assert allows(matcher, json.loads(model(v=example).model_dump_json()))
    rng = random.Random(0)
    for _ in range(20):
        model.model_validate_json(random_text(matcher, rng))


@pytest.mark.parametrize("day", ["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"])
def test_a_day_that_never_was_is_not_allowed(day):
    with pytest.raises(ValueError):
        date.fromisoformat(day)
    assert not allows(matcher_of({"type": "string", "format": "date"}), day)
    assert not allows(matcher_of({"type": "string", "format": "date-time"}), f"{day}T00:00:00Z")
