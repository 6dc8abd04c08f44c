"""LaTeX preprocessing: input files, macro expansion and brace matching. Nothing is compiled or executed."""

import re
from pathlib import Path

from grpo.errors import InputError

MAX_CHARACTERS = 20_000_000  # per paper, with its inputs and macros expanded
MAX_DEPTH = 20  # of nested inputs, and of nested macros
_MACRO_DEFINITION = re.compile(
    r"\\(?P<command>(?:new|renew|provide)command|DeclareMathOperator|def)\*?\s*\{?\\(?P<name>[a-zA-Z]+)\}?\s*"
    r"(?:\[(?P<count>\d)\](?P<default>\[[^\]]*\])?|(?P<parameters>(?:#\d)*))\s*(?=\{)"
)
_MACRO_ARGUMENT = re.compile(r"\s*(\\[a-zA-Z]+|.|\Z)", re.DOTALL)
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)


def read_latex(path: Path) -> str:
    """Return the source of the paper at `path` without comments, with its inputs and macros expanded."""
    return _expand_macros(_read_with_inputs(path, path.resolve().parent, 0), path)


def read_braced_group(text: str, start: int) -> tuple[str, int]:
    """Return the content of the group that opens at index `start`, and the index after its closing brace."""
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return text[start + 1 : token.start()], token.end()
    return text[start + 1 :], len(text)


def split_top_level(text: str, separator: str, *, brackets: bool = False) -> list[str]:
    """Split at the regex `separator` outside braces, environments and, if `brackets` is true, brackets.

    The matched separators are at the odd indices of the result.
    """
    openers, closers = ["{", "\\begin"], ["}", "\\end"]
    if brackets:
        openers += ["(", "[", "\\{"]
        closers += [")", "]", "\\}"]
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"({separator})|\\(?:begin|end)\b|\\.|[{{}}()\[\]]", text, re.DOTALL):
        depth += (token[0] in openers) - (token[0] in closers)
        if token[1] and depth == 0:
            parts += [text[start : token.start()], token[0]]
            start = token.end()
    return [*parts, text[start:]]


def _read_with_inputs(path: Path, root: Path, depth: int) -> str:
    """Read `path` without comments, and inline its input files. Files outside the directory `root` are skipped."""
    if depth > MAX_DEPTH or path.stat().st_size > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS:,} characters, or its inputs nest over {MAX_DEPTH} deep.")
    try:
        text = re.sub(r"(?<!\\)%.*(?:\n[ \t]*(?=\S))?", "", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Convert it to UTF-8.") from None

    def read_input(command: re.Match[str]) -> str:
        for suffix in (".tex", ""):
            file = (root / f"{command[1].strip()}{suffix}").resolve()
            if file.is_relative_to(root) and file.is_file():
                return _read_with_inputs(file, root, depth + 1)
        return ""

    return re.sub(r"\\(?:input|include)\s*\{([^{}]*)\}", read_input, text)


def _extract_macros(text: str) -> tuple[str, dict[str, tuple[int, str]]]:
    """Return `text` without its macro definitions, and each macro's argument count and body by name.

    Recursive macros and macros with an optional argument are omitted, so they stay unexpanded.
    """
    macros = {"bm": (1, r"\boldsymbol{#1}")}
    parts, position = [], 0
    while definition := _MACRO_DEFINITION.search(text, position):
        parts.append(text[position : definition.start()])
        body, position = read_braced_group(text, definition.end())
        if definition["default"] or re.search(rf"\\{definition['name']}(?![a-zA-Z])", body):
            continue
        if definition["command"] == "DeclareMathOperator":
            body = rf"\mathrm{{{body}}}"
        argument_count = int(definition["count"] or len(definition["parameters"] or "") // 2)
        macros[definition["name"]] = argument_count, body
    return "".join([*parts, text[position:]]), macros


def _expand_macros(text: str, path: Path) -> str:
    text, macros = _extract_macros(text)
    call_pattern = re.compile(rf"\\({'|'.join(macros)})(?![a-zA-Z])")
    for _ in range(MAX_DEPTH):
        parts, position, length = [], 0, 0
        while call := call_pattern.search(text, position):
            argument_count, body = macros[call[1]]
            parts.append(text[position : call.start()])
            arguments, position = _read_arguments(text, call.end(), argument_count)
            parts.append(_substitute_arguments(body, arguments))
            length += len(parts[-2]) + len(parts[-1])
            if length > MAX_CHARACTERS:
                raise InputError(f"The macros of {path} expand to over {MAX_CHARACTERS:,} characters.")
        if not parts:
            return text
        text = "".join([*parts, text[position:]])
    raise InputError(f"The macros of {path} nest over {MAX_DEPTH} deep.")


def _read_arguments(text: str, position: int, count: int) -> tuple[list[str], int]:
    """Return `count` macro arguments from index `position`, and the index after the last."""
    arguments = []
    for _ in range(count):
        token = _MACRO_ARGUMENT.match(text, position)
        assert token is not None
        if token[1] == "{":
            argument, position = read_braced_group(text, token.start(1))
        else:
            argument, position = token[1], token.end()
        arguments.append(argument)
    return arguments, position


def _substitute_arguments(body: str, arguments: list[str]) -> str:
    by_number = dict(enumerate(arguments, 1))
    expanded = re.sub(r"#([1-9])", lambda parameter: by_number.get(int(parameter[1]), ""), body)
    if re.search(r"\\[a-zA-Z]+\Z", expanded):  # a following letter must not extend the command's name
        return expanded + " "
    return expanded
