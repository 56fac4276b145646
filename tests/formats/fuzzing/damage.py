"""Mutators for bytes, text, protobuf messages and flatbuffer objects."""

import contextlib
import copy
import re

import numpy as np

_SMALL = [0, 1, 2, 3, 4, 5, 7, -1, -2, -3]
_LARGE = [100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1e30, float("nan"), float("inf")]
_PUNCTUATION = [*"()[]{}<>,;:=-+*/%^#'\"\\_? \n\r\0", "é", "µ", "\ufeff", "", ""]


def random_integer(rng, near=0):
    return rng.choice([*_SMALL, *_SMALL, *_LARGE, near + 1, near - 1, rng.randrange(160)])


def mutate_bytes(contents, rng, within=None):
    """Return a mutated copy. `within` confines the mutations to that many leading bytes."""
    damaged = bytearray(contents)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(min(within or 1 << 30, len(damaged)) or 1)
        length = rng.randint(1, 9)
        match rng.randrange(12):
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + length]
            case 2:
                damaged[at:at] = damaged[rng.randrange(at + 1) :][:length]
            case 3 | 4:
                at -= at % 4
                damaged[at : at + 4] = (random_integer(rng) % 2**32).to_bytes(4, "little")
            case _:
                damaged[at : at + 1] = [rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])]
    return bytes(damaged)


def mutate_text(text, rng, vocabulary=(), after=0):
    """Return text that is mutated from offset `after` on, mostly by replacing words or numbers."""
    parts = re.findall(r"[\w.]+|.", text[after:], re.DOTALL) or [""]
    words = [at for at, part in enumerate(parts) if part[:1].isalnum()] or [0]
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.choice(words)
        match rng.randrange(10):
            case 0:
                parts[rng.randrange(len(parts))] = rng.choice(_PUNCTUATION)
            case 1:
                parts[at] += rng.choice(_PUNCTUATION) * rng.choice([1, 1, 2, 300])
            case 2:
                parts[at] += "".join(parts[rng.randrange(len(parts)) :][: rng.randint(1, 9)])
            case 3 | 4 if vocabulary:
                parts[at] = rng.choice(vocabulary)
            case _ if parts[at][:1].isdigit():
                parts[at] = str(random_integer(rng))
            case _:
                parts[at] = parts[rng.choice(words)]
    return text[:after] + "".join(parts)


def _mutate_value(value, peers, rng):
    """Return another value, often from the same field elsewhere so that it stays meaningful."""
    if rng.random() < 0.5:
        return copy.deepcopy(rng.choice(peers))
    match value:
        case bool():
            return not value
        case int():
            return random_integer(rng, value)
        case float():
            return rng.choice(_FLOATS)
        case str():
            return rng.choice(["", f"{value}:1", f"^{value}", mutate_text(value, rng)])
        case bytes():
            return mutate_bytes(value, rng)
    return None


def _mutate_list(items, peers, rng):
    at = rng.randrange(len(items))
    match rng.randrange(8):
        case 0:
            del items[at]
        case 1:
            items.append(copy.deepcopy(items[at]))
        case 2:
            items.reverse()
        case 3:
            del items[at:]
        case _:
            items[at] = _mutate_value(items[at], peers, rng)


def _is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _set_fields(message):
    for field, value in message.ListFields():
        yield message, field
        inner = [value[key] for key in sorted(value)] if _is_map(field) else value
        for item in inner if field.is_repeated else [value]:
            if hasattr(item, "ListFields"):
                yield from _set_fields(item)


def mutate_message(message, rng, vocabulary=None):
    """Mutate one field in place. `vocabulary` has further values to try, by field name."""
    fields = list(_set_fields(message))
    if not fields:
        return
    # Half of the time each kind of field is as likely as any other, however rare it is.
    kinds = [field for _, field in fields]
    field = rng.choice(rng.choice([kinds, list(dict.fromkeys(kinds))]))
    owners = [owner for owner, other in fields if other is field]
    owner, values = rng.choice(owners), [getattr(item, field.name) for item in owners]
    value, words = getattr(owner, field.name), (vocabulary or {}).get(field.name, [])
    with contextlib.suppress(TypeError, ValueError):  # The field cannot hold it.
        if rng.random() < 0.1:
            owner.ClearField(field.name)
        elif _is_map(field):
            key, donor = rng.choice(sorted(value)), rng.choice(values)
            given = donor[rng.choice(sorted(donor))]
            if hasattr(given, "ListFields") and rng.random() < 0.6:
                value[key].CopyFrom(copy.deepcopy(given))
            else:
                del value[key]
        elif field.is_repeated:
            _mutate_list(value, [item for items in values for item in items], rng)
        elif field.message_type:
            value.CopyFrom(copy.deepcopy(rng.choice(values)))
        else:
            setattr(owner, field.name, _mutate_value(value, [*values, *words], rng))


def _attributes(item):
    for name, value in vars(item).items():
        if value is not None:
            yield item, name
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _attributes(inner)


def mutate_tables(root, rng):
    """Mutate one field of a flatbuffer's object tree in place."""
    fields = list(_attributes(root))
    name = rng.choice(list(dict.fromkeys(name for _, name in fields)))
    owners = [owner for owner, other in fields if other == name]
    owner, values = rng.choice(owners), [getattr(item, name) for item in owners]
    value = getattr(owner, name)
    if name == "data":
        value = np.frombuffer(mutate_bytes(bytes(value), rng), np.uint8)
    elif isinstance(value, list | np.ndarray):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if value:
            _mutate_list(value, [item for items in values for item in items], rng)
    else:
        value = _mutate_value(value, values, rng)
    setattr(owner, name, value)
