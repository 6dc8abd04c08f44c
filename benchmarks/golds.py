"""Check that the checker parses the golds of public datasets, accepts equivalent rewrites and rejects wrong edits.

    python -m benchmarks.golds DIRECTORY_OF_DATASETS [--errors]

Exact string matching is disabled. Rewrites and edits are made on the LaTeX text, without the checker's parser.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from rewards import grade
from rewards.checker.answers import parse_gold
from rewards.checker.choices import parse_gold_letters
from rewards.checker.grading import split_gold

GOLD_KEYS = ("correct_answer", "final_answer", "answer_value", "answer", "solution")
BOLD = r"\\(?:mathbf|boldsymbol|pmb)\s*\{\s*(\\?[A-Za-z]+)\s*\}"
SCRIPT = r"\s*[_^]\s*(?:\{(?:[^{}]|\{[^{}]*\})*\}|[A-Za-z\d]|\\[a-z]+\b(?!\{))"
BOLD_FACTOR = rf"\\(?:mathbf|boldsymbol|pmb)\{{\\?[A-Za-z]+\}}(?:{SCRIPT})*"
SCALAR = rf"(?:[A-Za-z]|\\(?:alpha|beta|gamma|lambda|mu|eta|sigma|kappa|tau|pi|omega)\b)(?:{SCRIPT})*"


def read_rows(directory):
    for path in sorted(directory.glob("*.jsonl")):
        yield from map(json.loads, filter(None, path.read_text(encoding="utf-8").split("\n")))


def get_gold(row):
    return next(row[key] for key in GOLD_KEYS if key in row)


def iterate_golds(directory):
    return map(get_gold, read_rows(directory))


def reformat_answer(text):
    """Return the same answer in different LaTeX notation."""
    text = re.sub(r"(?<!\\)\$", "", text).strip()
    if re.fullmatch(r"-?\d+", text):
        return f"{int(text):,}.0".replace(",", "{,}")
    if re.fullmatch("[A-J]", text):
        return f"\\textbf{{({text})}}"
    text = re.sub(r"\\[dt]?frac(?![a-z])", lambda match: r"\frac" if match[0] != r"\frac" else r"\dfrac", text)
    text = (
        re.sub(r"\\(?:left|right)(?![a-z])", "", text)
        if r"\left" in text
        else text.replace("(", r"\left(").replace(")", r"\right)")
    )
    text = re.sub(r"\^([\dA-Za-z])(?!\d)", r"^{\1}", text)
    text = re.sub(r"\\pi(?![a-z])", "π", re.sub(r"\\infty", "∞", text))
    return r"\displaystyle " + re.sub(r"(?<![\d]e)(?<![\^_])([+=-])", r" \1 ", text)


def split_terms(text):
    """Split a sum into signed terms. Text with an operator of lower precedence than + is one term."""
    terms, depth, start, bar_count = [], 0, 0, 0
    for token in re.finditer(r"\\[a-zA-Z]+|\\.|.", text):
        depth += (token[0] in ("{", "(", "[", r"\{")) - (token[0] in ("}", ")", "]", r"\}"))
        bar_count += token[0] in ("|", r"\|", r"\vert")
        if depth == 0 and re.fullmatch(r"[=<>,]|\\(?:[gl]eq?|in|int|mod|mid|triangleq)", token[0]):
            return [text]
        if (
            depth == 0
            and bar_count % 2 == 0
            and token[0] in "+-"
            and re.search(r"[^\s^_]\s*$", text[start : token.start()])
        ):
            terms.append(text[start : token.start()])
            start = token.start()
    return [*terms, text[start:]]


def generate_rewrites(text):
    """Yield (category, text) for rewrites that preserve the meaning."""
    yield "no bold", re.sub(BOLD, r"{\1}", text)
    yield (
        "other bold",
        re.sub(BOLD, lambda m: (r"\boldsymbol{%s}" if "mathbf" in m[0] else r"\mathbf{%s}") % m[1], text),
    )
    yield "no upright", re.sub(r"\\(?:mathrm|mathsf|text)\s*\{([^{}]*)\}", r"{\1}", text)
    yield (
        "upright marks",
        re.sub(r"\^\s*(?:\{\s*([HT])\s*\}|([HT]))", lambda m: rf"^{{\mathrm{{{m[1] or m[2]}}}}}", text),
    )
    yield "spacing", re.sub(r"(?<=[})]) (?=[\\A-Za-z])(?!\\right)", r" \\, ", re.sub(r"\s*([+=])\s*", r"\1", text))
    yield "reformatted", reformat_answer(text)
    terms = split_terms(text)
    if len(terms) > 1 and terms[-1].strip(" +-"):
        yield "terms reversed", " ".join(term if term.strip()[0] in "+-" else "+" + term for term in reversed(terms))
    if factors := re.fullmatch(rf"({SCALAR}) +({SCALAR}|{BOLD_FACTOR})", text):
        yield "factors swapped", f"{factors[2]} {factors[1]}"
    yield (
        "factors swapped",
        re.sub(rf"\{{({SCALAR}) +({SCALAR})\}}(?=\{{|$)", r"{\2 \1}", text) if r"\frac" in text[:7] else text,
    )


def generate_edits(text):
    """Yield (category, text) for edits that change the meaning."""

    def replace_first(pattern, replacement):
        return re.sub(pattern, replacement, text, count=1)

    yield (
        "^H for ^T",
        replace_first(r"(\^\s*\{?(?:\\math[a-z]{2}\{)?)([HT])(?![A-Za-z])", lambda m: m[1] + "HT"[m[2] == "H"]),
    )
    yield (
        "bold factors swapped",
        replace_first(
            rf"({BOLD_FACTOR}) *({BOLD_FACTOR})(?![_^(\[])", lambda m: f"{m[2]} {m[1]}" if m[1] != m[2] else m[0]
        ),
    )
    yield "sign", replace_first(r"(?<=[^\s{^]) *([+-])", lambda m: " - " if m[1] == "+" else " + ")
    yield "term added", text + r" + \sigma_z^2"
    terms = split_terms(text)
    yield "term dropped", "".join(terms[:-1]) or text
    yield "subscript", replace_first(r"_\s*(\{\s*)?[A-Za-y\d]", lambda m: f"_{m[1] or ''}z")
    yield "accent dropped", replace_first(r"\\(?:hat|bar|tilde|widetilde|overline|underline|mathcal)(?![a-z])", "")
    yield "accent added", replace_first(rf"^(?:{BOLD}|[A-Za-z]\b|[A-Za-z](?=_))", lambda m: rf"\hat{{{m[0]}}}")
    yield "case", replace_first(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", lambda m: m[0].swapcase())
    yield "other symbol", replace_first(r"\\(?:alpha|beta|gamma|lambda|mu|eta|sigma|theta|phi|tau)(?![a-z])", r"\\chi")
    yield "exponent", replace_first(r"\^\s*(\{\s*)?2", lambda m: f"^{m[1] or ''}3")
    yield "root dropped", replace_first(r"\\sqrt(?=\s*\{)", "")
    sum_factor_pattern = rf"(\\sum_\{{\s*([a-z])\s*=[^{{}}]*\}}(?:{SCRIPT})?)\s*"
    sum_factor_pattern += rf"((?:[A-Za-z]|\\[a-z]+|{BOLD})_(?:\2|\{{\2\}})(?:{SCRIPT})?) "
    yield "factor out of its sum", replace_first(sum_factor_pattern, r"\3 \1 ")


def is_parsable(text):
    """Return whether `text` parses as mathematics, as option letters, or as prose without mathematics."""
    gold = parse_gold(text)
    return gold.interpretations or parse_gold_letters(text) or (gold.is_prose and not re.search("[_^=]", text))


def is_accepted(parts, gold):
    return grade(", ".join(f"\\boxed{{{part}}}" for part in parts), gold, exact=False).correct


def generate_variants(gold, transform):
    """Yield (category, the gold's blanks with one transformed)."""
    parts = split_gold(gold)
    for index, part in enumerate(parts):
        for category, changed in transform(part):
            if changed != part:
                yield category, (*parts[:index], changed, *parts[index + 1 :])


def list_numeric_edits(text):
    """Yield (category, answer) for wrong answers that are close to the gold `text`."""
    yield "digit changed", re.sub(r"\d(?=\D*$)", lambda match: str((int(match[0]) + 3) % 10), text)
    yield "negated", f"-({text})" if re.fullmatch(r"[^=,<>]*[1-9][^=,<>]*", text) and r"\pm" not in text else text
    yield "last digit dropped", re.sub(r"^(-?\d+\.\d+)[1-9]$", r"\1", text)
    yield "percent sign", re.sub(r"^0\.\d*[1-9]$", r"\g<0>\\%", text)
    yield "item dropped", re.sub(r",[^,()]*$", "", text) if not re.search(r"\d,\S*\d{3}", text) else text


def measure_with_problems(directory, report):
    """Print how often a rewritten gold, a wrong edit and the problem's own text are accepted, given the problem."""
    totals, accepted = Counter(), Counter()
    for row in read_rows(directory):
        gold, problem = get_gold(row), row.get("problem") or row.get("question")
        parts = [re.sub(r"\\?\$", "", part) for part in split_gold(gold)]
        if not problem or len(parts) > 1 or parse_gold_letters(parts[0]):
            continue
        answers = [("rewritten gold", reformat_answer(parts[0]))]
        answers += [(category, answer) for category, answer in list_numeric_edits(parts[0]) if answer != parts[0]]
        responses = [(category, f"\\boxed{{{answer}}}") for category, answer in answers] + [("echoed problem", problem)]
        for category, response in responses:
            totals[category] += 1
            accepted[category] += (result := grade(response, gold, problem=problem, exact=False).correct)
            if result != (category == "rewritten gold"):
                report(" ", category, "|", response[-100:], "|", parts[0], "|", problem[-100:])
    if totals:
        print(
            f"{directory.name}: accepted "
            + ", ".join(f"{category} {accepted[category]}/{n}" for category, n in totals.items())
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--errors", action="store_true")
    arguments = parser.parse_args()
    report = print if arguments.errors else lambda *_: None

    for directory in sorted(path for path in arguments.directory.iterdir() if path.is_dir()):
        golds, match_count = list(iterate_golds(directory)), 0
        for gold in golds:
            parts = split_gold(gold)
            parsed = all(map(is_parsable, parts))
            if parsed and is_accepted(map(reformat_answer, parts), gold):
                match_count += 1
            else:
                report("  unmatched" if parsed else "  unparsed", *parts)
        print(
            f"{directory.name:22} {match_count:5} of {len(golds):5} parse and match a reformatted copy: "
            f"{match_count / len(golds):.1%}"
        )
        measure_with_problems(directory, report)

    golds = [
        gold for gold in iterate_golds(arguments.directory / "wirelessmathbench_xl") if not parse_gold_letters(gold)
    ]
    for title, transform, expected in [
        ("equivalent rewrites", generate_rewrites, True),
        ("meaning-changing edits", generate_edits, False),
    ]:
        totals, accepted = Counter(), Counter()
        for gold in golds:
            for category, parts in generate_variants(gold, transform):
                totals[category] += 1
                accepted[category] += (result := is_accepted(parts, gold))
                if result != expected:
                    report(" ", category, "|", *parts, "|", *split_gold(gold))
        print(f"{title}: {accepted.total()} of {totals.total()} accepted, {accepted.total() / totals.total():.2%}")
        print("  " + ", ".join(f"{category} {accepted[category]}/{count}" for category, count in totals.items()))


if __name__ == "__main__":
    main()
