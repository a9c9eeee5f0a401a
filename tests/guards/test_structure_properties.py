"""Schemas thrown together at random, sound or not."""

import random

from selfright.contract.errors import Refusal
from selfright.engine.sampling.grammar import GrammarError
from support.structure import rig, schema_format

DRAFTS = ["http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#", "urn:unknown"]
JUNK = [None, True, -1, 1.5, 10**30, "", "(", "#/x", [], [[]], {}, {"a": 1}]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]


def random_schema(draws, depth=0):
    def child():
        return random_schema(draws, depth + 1) if depth < 2 else {"type": draws.choice(TYPES)}

    def some(values):
        return draws.sample(values, draws.randint(1, 2))

    makers = {
        "type": lambda: draws.choice([*TYPES, some(TYPES)]),
        "enum": lambda: some(["a", 'q"', 1, 2.5, None, [1], {"a": 1}]),
        "const": lambda: draws.choice(["a", 1, True]),
        "required": lambda: some(["a", "b", "c"]),
        "pattern": lambda: draws.choice(["^a+$", "b", r"^\d{2}", "^(?!a)"]),
        "format": lambda: draws.choice(["date", "time", "uuid", "ipv4", "other"]),
        "$ref": lambda: draws.choice(["#/definitions/part", "#/definitions/part", "#"]),
        "$schema": lambda: draws.choice(DRAFTS),
        "dependencies": lambda: {"a": draws.choice([["b"], child()])},
        "patternProperties": lambda: {pattern: child() for pattern in some(["^a", "^b", "c"])},
        "properties": lambda: {name: child() for name in some(["a", "b", "c"])},
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [child(), child()]),
        **dict.fromkeys(["items", "additionalItems", "additionalProperties", "propertyNames"], child),
        **dict.fromkeys(["not", "unevaluatedProperties"], child),
        **dict.fromkeys(
            ["minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"],
            lambda: draws.randint(1, 4),
        ),
    }
    keywords = draws.sample(list(makers), draws.randint(1, 3))
    schema = {key: draws.choice(JUNK) if draws.random() < 0.04 else makers[key]() for key in keywords}
    if draws.random() < 0.5:
        schema.setdefault("type", draws.choice(TYPES))
    return schema if depth else {**schema, "definitions": {"part": child()}}


def test_a_strict_schema_is_refused_or_every_reply_satisfies_it():
    num_checked = 0
    for seed in range(300):
        schema = random_schema(random.Random(seed))
        try:
            structure = rig().plan(response_format=schema_format(schema, strict=True))
            walk = rig().babble(structure, seed, max_tokens=80)
        except (Refusal, GrammarError):
            continue
        if walk:
            rig().verified(structure, rig().spell(walk))
            num_checked += 1
    assert num_checked > 80
