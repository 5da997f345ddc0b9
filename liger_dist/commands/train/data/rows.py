"""What every reader yields, and which columns make a row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from liger_dist.config import JsonObject, nearest

_SUPERVISED = (("text",), ("prompt", "completion"), ("messages",))
_PUBLISHED = (("conversations",), ("conversation",), ("instruction", "output"))  # for rows that have none of the above
_PAIR = ("chosen", "rejected")
_EXTRAS = ("system", "input", "history", "tools", "documents", "chat_template_kwargs")
_ROLES = (*(role for form in (*_SUPERVISED, _PAIR, *_PUBLISHED) for role in form), *_EXTRAS)


class Row(NamedTuple):
    where: str  # the file and the line
    fields: JsonObject


class Passage(NamedTuple):
    """A part of a plain text file, which is one document of any size."""

    where: str
    text: str
    first: bool
    last: bool


class Notice(NamedTuple):
    """Something that happened to a line or a file. The summary counts these."""

    where: str
    what: str


def plain(name: object) -> str:
    """A column's name, whatever its letter case and the spaces round it."""
    return str(name).strip().lower()


def empty(value: object) -> bool:
    return value is None or (
        isinstance(value, list | dict | str) and not (value.strip() if type(value) is str else value)
    )


def strings(value: object) -> Iterator[str]:
    """The strings in a value of any depth, without the spaces around them."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings(each)


@dataclass(frozen=True)
class Layout:
    """How to read rows. `columns` maps a role to the column that plays it; empty, columns are named as their roles."""

    pairs: bool = False
    columns: tuple[tuple[str, str], ...] = ()
    encoding: str | None = None

    published: ClassVar[tuple[tuple[str, ...], ...]] = _PUBLISHED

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
        """To name the columns of one kind of row is to choose that kind."""
        given = dict(self.columns)
        usual = _EXTRAS if given.keys() - _EXTRAS else _ROLES
        return {role: role for role in usual if role not in given.values()} | given

    def forms(self, names: Iterable[object]) -> list[tuple[str, ...]]:
        """The kinds of row that these columns can hold."""
        given = set(map(plain, names))
        roles = {role for role, name in self.names.items() if name in given}
        if self.pairs:
            return [_PAIR] * roles.issuperset(_PAIR)
        return list(filter(roles.issuperset, _SUPERVISED)) or list(filter(roles.issuperset, self.published))

    def select(self, row: Row) -> tuple[JsonObject, JsonObject]:
        """The values of the row's kind and of its extras by role, and the other columns that hold something by name.

        A null stays, as None, only where no other kind of row is complete.
        """
        names, fields = self.names, JsonObject()
        for name, value in row.fields.items():
            if plain(name) in fields and plain(name) in names.values():
                raise ValueError(f'{row.where}: there are two columns called "{plain(name)}"; remove one')
            fields[plain(name)] = value
        forms = self.forms(name for name, value in fields.items() if value not in (None, "", []))
        if len(forms) > 1:
            choices = " or ".join(f"--columns {','.join(form)}" for form in forms)
            raise ValueError(f"{row.where}: this row can be read in {len(forms)} ways; choose with {choices}")
        forms = forms or self.forms(fields)
        if not forms:
            raise ValueError(f"{row.where}: {self.missing(fields)}")
        values = {
            role: fields[names[role]] for role in ("prompt",) * self.pairs + forms[0] if names.get(role) in fields
        }
        extras = _EXTRAS + ("messages", "conversations", "instruction") * self.pairs
        values |= {role: fields[names[role]] for role in extras if not empty(fields.get(names.get(role, ""), None))}
        taken = {names[role] for role in values}
        return values, {name: value for name, value in fields.items() if name not in taken and not empty(value)}

    def missing(self, names: Iterable[object]) -> str:
        """Why these columns make no row."""
        given = [plain(name) for name in names]
        wanted = [_PAIR] if self.pairs else _SUPERVISED + _PUBLISHED
        begun = [form for form in wanted if self.pairs or any(self.names.get(role) in given for role in form)]
        roles = [role for form in begun for role in form] or list(dict(self.columns))
        absent = [self.names.get(role, role) for role in roles if self.names.get(role) not in given]
        cause = "no " + " and no ".join(f'"{name}"' for name in absent) if absent else "no column to train on"
        found = ", ".join(f'"{name[:40]}"' for name in given[:12]) or "nothing"
        need = "text, or prompt and completion, or messages, or conversations, or instruction and output"
        if not self.pairs and set(_PAIR) <= set(given):
            return f"{cause} among {found}; these rows are for --loss dpo, orpo, simpo or cpo"
        need = "prompt, chosen and rejected" if self.pairs else need
        return f"{cause} among {found}; a row needs {need} (--columns ROLE=NAME,... takes other names)"
