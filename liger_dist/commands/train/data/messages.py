"""Messages as people publish them (OpenAI's form, ShareGPT's, content parts), brought into one form.

Each has a "role" and a string as its "content". It may have "tool_calls", each with a "function"; "reasoning_content";
"weight", which is 0 or 1; and whatever else the row gave it.
"""

import json
from typing import Any

from liger_dist.commands.train.data.rows import empty, plain
from liger_dist.config import JsonObject

Message = JsonObject
REASONING = ("reasoning_content", "thinking", "reasoning")

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_WEIGHTS = ("weight", "train", "training", "loss")


def decoded(value: object) -> Any:
    """Parse a string that holds JSON, which is how a CSV cell holds a list. Return any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def parse(value: object, column: str) -> list[Message]:
    value = decoded(value)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'"{column}" must be a JSON list of objects such as {{"role": "user", "content": "..."}}')
    return [_message(message, f'message {number} of "{column}"') for number, message in enumerate(value, start=1)]


def _message(given: Message, which: str) -> Message:
    message = {plain(key): value for key, value in given.items() if value is not None}
    for name, sharegpt in (("role", "from"), ("content", "value")):
        if name not in message and sharegpt in message:
            message[name] = message.pop(sharegpt)
    if "role" not in message:
        raise ValueError(f'{which} has no "role"')
    named = plain(message.pop("role"))
    if (role := _ALIASES.get(named, named)) not in ROLES:
        raise ValueError(f"{which} has the role {named!r}, which is none of {', '.join(ROLES)}")
    content = message.pop("content", None)
    message = {key: value for key, value in message.items() if not empty(value)}
    if named in ("function_call", "tool_call") and not empty(content):
        message["function_call"], content = content, ""
    if calls := [call for key in ("tool_calls", "function_call") for call in _calls(message.pop(key, []), which)]:
        message["tool_calls"] = calls
    thoughts = [message.pop(key) for key in REASONING if isinstance(message.get(key), str)]
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # a result may be any JSON value
    elif isinstance(content, list):
        content = _join_parts(content, thoughts, which)
    if thoughts:
        message["reasoning_content"] = "\n".join(dict.fromkeys(thoughts))
    if not isinstance(content, str) and not (content is None and (calls or thoughts)):
        raise ValueError(f'{which} needs text as its "content"')
    if weights := [decoded(message.pop(key)) for key in _WEIGHTS if key in message]:
        if any(weight not in (0, 1) for weight in weights):
            raise ValueError(f"{which} has the weight {weights[0]!r}; write 1 to train on it, or 0 to leave it out")
        message["weight"] = int(all(weights))
    return {"role": role, "content": content or ""} | message


def _are_parts(content: object) -> bool:
    parts = content if isinstance(content, list) else ()
    return bool(parts) and all(isinstance(it, dict) and "text" in it and it.keys() <= {"type", "text"} for it in parts)


def _join_parts(parts: list[JsonObject | str], thoughts: list[str], which: str) -> str:
    """The text of content parts. Their reasoning is added to `thoughts`."""
    texts: list[str] = []
    for part in parts:
        fields: JsonObject = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        words = next((fields[key] for key in ("text", *REASONING) if isinstance(fields.get(key), str)), None)
        if words is None:
            raise ValueError(f"{which} has a part of type {kind!r}, and only text can be trained on; remove the part")
        (thoughts if kind in REASONING else texts).append(words)
    return "".join(texts)


def _calls(value: object, which: str) -> list[JsonObject]:
    value, calls = decoded(value), []
    for call in value if isinstance(value, list) else [value]:
        call = decoded(call)
        if isinstance(call, dict) and not isinstance(call.get("function"), dict):
            outer = {key: call[key] for key in ("id", "type") if key in call}
            call = outer | {"function": {key: it for key, it in call.items() if key not in outer}}
        if not isinstance(call, dict) or not isinstance(call["function"].get("name"), str):
            raise ValueError(f'{which} has a tool call that is not an object with a "name" and "arguments"')
        function = dict(call["function"])
        if empty(function.get("arguments")):
            function["arguments"] = function.pop("parameters", None) or {}
        calls.append({"type": "function"} | call | {"function": function})
    return calls
