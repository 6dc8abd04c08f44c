r"""Repairs backslash escapes that JSON, YAML, Python or a shell has misinterpreted, as in LaTeX commands.

In a JSON string or a double-quoted YAML or Python string, `\frac` is a form feed and "rac". In single quotes, `\n` is a
backslash and an n.
"""

import re

# By control character: its escape letter, and the suffixes of the LaTeX commands that start with that letter.
_COMMANDS = {
    "\a": ("a", "lpha|pprox|ngle|rc(?:sin|cos|tan)|st"),
    "\b": ("b", "oxed|eta|egin|ar|inom|f|mod|ig[a-z]*|oldsymbol|ullet|ot|ackslash|ecause"),
    "\x1b": ("e", "nd|psilon|quiv|ta|xp|xists|ll|mph|mptyset"),
    "\f": ("f", "rac|orall|box|lat"),
    "\n": ("n", "abla|eq?|eg|u|ot|otin|mid|ewline|ewpage|oindent|onumber"),
    "\r": ("r", "ight(?:arrow)?|ho|angle|ceil|floor|m"),
    "\t": ("t", "ext(?:bf|it|rm|tt|sf|style)?|imes|heta|frac|anh?|au|ilde|op?|riangle|herefore|ag"),
    "\v": ("v", "ec|ar(?:epsilon|phi|theta)|dots|ert|ee"),
}
_ANY_COMMAND = re.compile("|".join(f"{control}(?:{suffixes})(?![a-z])" for control, (_, suffixes) in _COMMANDS.items()))
# A line break or a tab also occurs in prose, tables and code, so it indicates a command only in these forms.
_UNAMBIGUOUS_COMMAND = re.compile(
    "|".join(
        f"{control}(?:{suffixes})(?![a-z])" for control, (_, suffixes) in _COMMANDS.items() if control not in "\n\t"
    )
    + r"|\nabla(?![a-z])|\n(?<=[ $]\n)eq(?= *[\w\\-])"
    + r"|\t(?:ext[a-z]{0,2}\{|(?:frac|ilde)\{|(?:imes|heta|riangle|herefore)(?![a-z]))|\t(?<=\$\t)a[nu](?![a-z])"
)
_LINE_BREAK_ESCAPE = re.compile(
    "|".join(rf"(?<!\\)\\{_COMMANDS[c][0]}(?!(?:{_COMMANDS[c][1]})(?![a-z]))" for c in "\n\r\t")
)
_CONTROL_CHARACTERS = {letter: control for control, (letter, _) in _COMMANDS.items()}


def restore_latex(text: str) -> str:
    """Restore the LaTeX commands whose start became a control character, if at least one is unambiguous."""
    if text.isprintable() or not _UNAMBIGUOUS_COMMAND.search(text):
        return text

    def restore_command(match: re.Match[str]) -> str:
        is_indentation = match[0][0] == "\t" and text[match.start() - 1 : match.start()] in ("\n", "\t")
        is_line_start = match[0][0] == "\n" and text[match.start() - 1 : match.start()] in tuple("\n.:?!")
        if (is_indentation or is_line_start) and not _UNAMBIGUOUS_COMMAND.match(text, match.start()):
            return match[0]
        return f"\\{_COMMANDS[match[0][0]][0]}{match[0][1:]}"

    return _ANY_COMMAND.sub(restore_command, text)


def decode_escapes(text: str, letters: str = "nrt") -> str:
    r"""Replace `\n`, `\r` and `\t`, of those in `letters`, unless they start a LaTeX command such as `\text`."""
    return _LINE_BREAK_ESCAPE.sub(
        lambda match: _CONTROL_CHARACTERS[match[0][1]] if match[0][1] in letters else match[0], text
    )
