"""Defaults that can be told from an equal value that was given."""


class Default:
    """The base of them all."""


class DefaultInt(int, Default): ...


class DefaultFloat(float, Default): ...


class DefaultTuple(tuple[int, ...], Default): ...


def is_given(value: object) -> bool:
    return not isinstance(value, Default)
