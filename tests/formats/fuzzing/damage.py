"""Ways to damage bytes, text, protobuf messages and plain objects."""

import contextlib
import copy
import re

import numpy as np

_SMALL = [0, 1, 2, 3, 4, 5, 7, -1, -2, -3]
_LARGE = [100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1e30, float("nan"), float("inf")]
_MARKS = [*"()[]{}<>,;:=-+*/%^#'\"\\_? \n\r\0", "é", "µ", "\ufeff", "", ""]


def integer(chance, near=0):
    return chance.choice([*_SMALL, *_SMALL, *_LARGE, near + 1, near - 1, chance.randrange(160)])


def in_bytes(contents, chance, within=None):
    """`within` keeps the damage to so many of the first bytes."""
    damaged = bytearray(contents)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(min(within or 1 << 30, len(damaged)) or 1)
        length = chance.randint(1, 9)
        match chance.randrange(12):
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + length]
            case 2:
                damaged[at:at] = damaged[chance.randrange(at + 1) :][:length]
            case 3 | 4:
                at -= at % 4
                damaged[at : at + 4] = (integer(chance) % 2**32).to_bytes(4, "little")
            case _:
                damaged[at : at + 1] = [chance.choice([0, 1, 2, 127, 255, chance.randrange(256)])]
    return bytes(damaged)


def in_text(text, chance, vocabulary=(), after=0):
    """Mostly, a word or a number takes another's place."""
    parts = re.findall(r"[\w.]+|.", text[after:], re.DOTALL) or [""]
    words = [at for at, part in enumerate(parts) if part[:1].isalnum()] or [0]
    for _ in range(chance.choice([1, 1, 2])):
        at = chance.choice(words)
        match chance.randrange(10):
            case 0:
                parts[chance.randrange(len(parts))] = chance.choice(_MARKS)
            case 1:
                parts[at] += chance.choice(_MARKS) * chance.choice([1, 1, 2, 300])
            case 2:
                parts[at] += "".join(parts[chance.randrange(len(parts)) :][: chance.randint(1, 9)])
            case 3 | 4 if vocabulary:
                parts[at] = chance.choice(vocabulary)
            case _ if parts[at][:1].isdigit():
                parts[at] = str(integer(chance))
            case _:
                parts[at] = parts[chance.choice(words)]
    return text[:after] + "".join(parts)


def _other(value, peers, chance):
    """Often one that the same field has elsewhere, so that names and numbers stay meaningful."""
    if chance.random() < 0.5:
        return copy.deepcopy(chance.choice(peers))
    match value:
        case bool():
            return not value
        case int():
            return integer(chance, value)
        case float():
            return chance.choice(_FLOATS)
        case str():
            return chance.choice(["", f"{value}:1", f"^{value}", in_text(value, chance)])
        case bytes():
            return in_bytes(value, chance)
    return None


def _in_list(items, peers, chance):
    at = chance.randrange(len(items))
    match chance.randrange(8):
        case 0:
            del items[at]
        case 1:
            items.append(copy.deepcopy(items[at]))
        case 2:
            items.reverse()
        case 3:
            del items[at:]
        case _:
            items[at] = _other(items[at], peers, chance)


def _is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _places(message):
    for field, value in message.ListFields():
        yield message, field
        inner = [value[key] for key in sorted(value)] if _is_map(field) else value
        for item in inner if field.is_repeated else [value]:
            if hasattr(item, "ListFields"):
                yield from _places(item)


def in_message(message, chance, vocabulary=None):
    """Changes a field. `vocabulary` has further values, by the name of their field."""
    places = list(_places(message))
    if not places:
        return
    # Half of the time each kind of field is as likely as any other, however rare it is.
    kinds = [field for _, field in places]
    field = chance.choice(chance.choice([kinds, list(dict.fromkeys(kinds))]))
    owners = [owner for owner, other in places if other is field]
    owner, values = chance.choice(owners), [getattr(item, field.name) for item in owners]
    value, words = getattr(owner, field.name), (vocabulary or {}).get(field.name, [])
    with contextlib.suppress(TypeError, ValueError):  # The field cannot hold it.
        if chance.random() < 0.1:
            owner.ClearField(field.name)
        elif _is_map(field):
            key, donor = chance.choice(sorted(value)), chance.choice(values)
            given = donor[chance.choice(sorted(donor))]
            if hasattr(given, "ListFields") and chance.random() < 0.6:
                value[key].CopyFrom(copy.deepcopy(given))
            else:
                del value[key]
        elif field.is_repeated:
            _in_list(value, [item for items in values for item in items], chance)
        elif field.message_type:
            value.CopyFrom(copy.deepcopy(chance.choice(values)))
        else:
            setattr(owner, field.name, _other(value, [*values, *words], chance))


def _attributes(item):
    for name, value in vars(item).items():
        if value is not None:
            yield item, name
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _attributes(inner)


def in_tables(root, chance):
    """Changes a field of a flatbuffer's objects."""
    places = list(_attributes(root))
    name = chance.choice(list(dict.fromkeys(name for _, name in places)))
    owners = [owner for owner, other in places if other == name]
    owner, values = chance.choice(owners), [getattr(item, name) for item in owners]
    value = getattr(owner, name)
    if name == "data":
        value = np.frombuffer(in_bytes(bytes(value), chance), np.uint8)
    elif isinstance(value, list | np.ndarray):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if value:
            _in_list(value, [item for items in values for item in items], chance)
    else:
        value = _other(value, values, chance)
    setattr(owner, name, value)
