"""What every reader yields, and which columns make a row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from liger_dist.config import nearest

_SUPERVISED = (("text",), ("prompt", "completion"), ("messages",))
_PAIR = ("chosen", "rejected")
_ROLES = ("text", "prompt", "completion", "messages", *_PAIR)


class Row(NamedTuple):
    where: str  # the file and the line
    fields: dict[str, Any]


class Passage(NamedTuple):
    """A part of a plain text file, which is one document of any size."""

    where: str
    text: str
    first: bool
    last: bool


def plain(name: object) -> str:
    """A column's name, whatever its letter case and the spaces round it."""
    return str(name).strip().lower()


@dataclass(frozen=True)
class Layout:
    """How to read rows. `columns` maps a role to the column that plays it; empty, columns are named as their roles."""

    pairs: bool = False
    columns: tuple[tuple[str, str], ...] = ()
    encoding: str | None = None

    @staticmethod
    def parse_columns(flag: str | None) -> tuple[tuple[str, str], ...]:
        parts = [part.partition("=") for part in flag.split(",")] if flag else []
        columns = tuple((plain(role), plain(name or role)) for role, _, name in parts)
        for role, _ in columns:
            if role not in _ROLES:
                raise ValueError(
                    f'--columns: "{role}" is none of {", ".join(_ROLES)}{nearest(role, _ROLES)}; '
                    "write, for example, --columns prompt=question,completion=answer"
                )
        return columns

    @property
    def names(self) -> dict[str, str]:
        return dict(self.columns) or {role: role for role in _ROLES}

    def forms(self, names: Iterable[object]) -> list[tuple[str, ...]]:
        """The kinds of row that these columns can hold."""
        given = set(map(plain, names))
        roles = {role for role, name in self.names.items() if name in given}
        return [form for form in ((_PAIR,) if self.pairs else _SUPERVISED) if roles.issuperset(form)]

    def select(self, row: Row) -> dict[str, Any]:
        """The row's values by role. A null stays, as None, only where no other kind of row is complete."""
        fields: dict[str, Any] = {}
        for name, value in row.fields.items():
            if plain(name) in fields and plain(name) in self.names.values():
                raise ValueError(f'{row.where}: there are two columns called "{plain(name)}"; remove one')
            fields[plain(name)] = value
        forms = self.forms(name for name, value in fields.items() if value not in (None, "", []))
        if len(forms) > 1:
            choices = " or ".join(f"--columns {','.join(form)}" for form in forms)
            raise ValueError(f"{row.where}: this row can be read in {len(forms)} ways; choose with {choices}")
        forms = forms or self.forms(fields)
        if not forms:
            raise ValueError(f"{row.where}: {self.missing(fields)}")
        roles = ("prompt", *_PAIR) if self.pairs else forms[0]
        return {role: fields[self.names[role]] for role in roles if self.names.get(role) in fields}

    def missing(self, names: Iterable[object]) -> str:
        """Why these columns make no row."""
        given = [plain(name) for name in names]
        wanted = [_PAIR] if self.pairs else _SUPERVISED
        begun = [form for form in wanted if self.pairs or any(self.names.get(role) in given for role in form)]
        roles = [role for form in begun for role in form] or list(dict(self.columns))
        absent = [self.names.get(role, role) for role in roles if self.names.get(role) not in given]
        cause = "no " + " and no ".join(f'"{name}"' for name in absent) if absent else "no column to train on"
        found = ", ".join(f'"{name[:40]}"' for name in given[:12]) or "nothing"
        need = "prompt, chosen and rejected" if self.pairs else "text, or prompt and completion, or messages"
        if not self.pairs and set(_PAIR) <= set(given):
            return f"{cause} among {found}; these rows are for --loss dpo, orpo, simpo or cpo"
        return f"{cause} among {found}; a row needs {need} (--columns ROLE=NAME,... takes other names)"
