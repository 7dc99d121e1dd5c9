"""Schemas of the kinds that tools have, written by hand and by pydantic."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

import pydantic

from tests.support.scripted import object_of

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SHORT = {"type": "string", "maxLength": 12}


class Unit(enum.Enum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool = True


class Booking(pydantic.BaseModel):
    day: datetime.date
    unit: Unit = Unit.KELVIN
    note: str | None = None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[float, float]


class Stamp(pydantic.BaseModel):
    id: uuid.UUID
    at: datetime.datetime


class Tree(pydantic.BaseModel):
    value: int = pydantic.Field(ge=0, le=99)
    children: list["Tree"] = pydantic.Field([], max_length=2)


SCHEMAS = [
    object_of(),
    object_of(city=TEXT),
    object_of(["b"], a=WHOLE, b={"type": "boolean"}, c={"type": "null"}, ab=SHORT),
    object_of([], x={"type": "number", "minimum": -1.5, "exclusiveMaximum": 2}, y=WHOLE | {"multipleOf": 5}),
    object_of(size={"enum": ["S", "M", "it's", "1", 2, None, True]}, fixed={"const": {"k": [1, "v"]}}),
    object_of(code=TEXT | {"pattern": r"^[A-Z]{2}-\d{3}$"}, link=TEXT | {"pattern": "^a/", "maxLength": 9}),
    object_of(word=TEXT | {"minLength": 3, "maxLength": 5}, mail=TEXT | {"format": "email", "maxLength": 30}),
    object_of(tags={"type": "array", "items": SHORT, "minItems": 2, "maxItems": 4}),
    object_of(rows={"type": "array", "items": object_of(["n"], n=WHOLE, s=SHORT), "maxItems": 2}),
    object_of(either={"anyOf": [SHORT, WHOLE | {"minimum": 500}, {"type": "array", "items": WHOLE, "maxItems": 1}]}),
    object_of(maybe={"type": ["string", "null", "boolean"]}, path=TEXT | {"format": "file-path"}),
    object_of(counts={"type": "object", "additionalProperties": WHOLE, "propertyNames": TEXT}),
    object_of(anything={}, pair={"type": "array", "prefixItems": [SHORT, WHOLE], "items": False}),
    object_of(n=WHOLE) | {"additionalProperties": {"type": "boolean"}},
    object_of(**{"first name": SHORT, "größe": WHOLE}),
    Booking.model_json_schema(),
    Stamp.model_json_schema(),
    Tree.model_json_schema(),
]
