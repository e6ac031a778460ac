"""What only a flag or a kind of env asks for. Each is imported then, and not before."""

from ..errors import UserError


def missing_extra(what: str, extra: str, packages: str) -> UserError:
    return UserError(f"{what} needs the {extra} extra: run pip install {packages}")
