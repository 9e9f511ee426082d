"""Hypothesis strategies for frames: messages of any declared type, and damage to their bytes."""

from hypothesis import strategies as st
from msgspec import NODEFAULT, inspect

_INTEGERS = [0, 1, -1, 2, 17, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
_FLOATS = [0.0, 1.0, -1.0, 1e-45, 1e-320, 1e39, -1e39, float("inf"), float("-inf"), float("nan")]
_SPLICES = [b"\xc1", b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\xa2\xff\xfe"]
_SPLICES += [b"\xd7\xff" + b"\xff" * 8, b"\x91" * 20_000, b"\x81\xa1x" * 20_000]


def values(annotation):
    """Values of the right types, with numbers at their edges. They may break a declared range."""
    return _values(inspect.type_info(annotation))


def _values(kind):
    match kind:
        case inspect.StructType():
            required = [f for f in kind.fields if f.default is NODEFAULT and f.default_factory is NODEFAULT]
            optional = {f.name: _values(f.type) for f in kind.fields if f not in required}
            fields = st.fixed_dictionaries({f.name: _values(f.type) for f in required}, optional=optional)
            return fields.map(lambda given: kind.cls(**given))
        case inspect.NamedTupleType():
            return st.builds(kind.cls, *(_values(field.type) for field in kind.fields))
        case inspect.UnionType():
            return st.one_of(*map(_values, kind.types))
        case inspect.ListType():
            return st.lists(_values(kind.item_type), max_size=3)
        case inspect.VarTupleType():
            return st.lists(_values(kind.item_type), max_size=3).map(tuple)
        case inspect.TupleType():
            return st.tuples(*map(_values, kind.item_types))
        case inspect.DictType():
            return st.dictionaries(_values(kind.key_type), _values(kind.value_type), max_size=2)
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
    return {
        inspect.IntType: st.sampled_from(_INTEGERS),
        inspect.FloatType: st.sampled_from(_FLOATS),
        inspect.StrType: st.sampled_from(["", "a", "\0", "é" * 40]),
        inspect.BytesType: st.binary(max_size=17),
        inspect.BoolType: st.booleans(),
        inspect.NoneType: st.none(),
        inspect.AnyType: st.sampled_from([None, True, "a", [1.5]]),
    }[type(kind)]


@st.composite
def damaged(draw, data):
    """Other bytes than `data`: it is cut short, has a bit flipped, or has something put into it."""
    at = draw(st.integers(0, len(data)))
    way = draw(st.sampled_from(["cut", "flip", "splice"])) if at < len(data) else "splice"
    if way == "cut":
        return data[:at]
    if way == "flip":
        return data[:at] + bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 :]
    return data[:at] + draw(st.sampled_from(_SPLICES) | st.binary(min_size=1, max_size=8)) + data[at:]
