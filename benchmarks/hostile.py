"""Find the checker's slowest inputs and its errors, among adversarial responses of up to 1 MB and fuzzed ones.

python -m benchmarks.hostile [--fuzz 30000]
"""

import argparse
import random
from time import perf_counter

from rewards import Status, grade
from rewards.checker.notation import NAMES

REPEATED_PATTERNS = r"""
1;9.9;(;{;[;|;-;^;_;!;';$;\;,;.;x;A;a;或;²;½;%;°;:;=;<;#;*; ;1 ;1,;1+;x^;2^;1/;x_;A, ;A or ;1 or ;is ;one ;1 cm ;1,000,;
\boxed{;\boxed{1};\boxed{x+1};\frac{;\sqrt;\text{;\(;\[;\pm;\sin ;\sum_k ;<think>;<answer>;<answer>1</answer>;<<;
answer is ;#### ;\begin{matrix};\mathbf{A};\sum_{k=1}^{99};9!;(1,2)\cup;\pm 1,;(x,1),;\hat;\sqrt{x}+;x<;x=;
\lfloor n\rfloor;\int ;\int_0^1 x dx+;, k \in Z;H_2O;1 \text{ m}^3;\boxed{1} so then we get """.replace("\n", "").split(
    ";"
)
REPEATED_PATTERNS.append("\n")
GOLDS = [["1", "x"], *r"12;x+1;B;\mathbf{A}^H \mathbf{x};(1,2], 3;y = 2x;5 \text{ cm};yes;0<x<1".split(";")]
FUZZ_TOKENS = "0 1 2 9 12 0.5 1e3 x y n e i A H T ( ) ( ) { } { } [ ] + - ^ _ , = / cm or".split() * 6
FUZZ_TOKENS += [f"\\{name} " if name.isascii() and name.isalpha() else name for name in NAMES]
FUZZ_TOKENS += [r"\mathbf{A}", r"\text{", r"\begin{pmatrix}", r"\end{pmatrix}"]
FUZZ_TOKENS += ["$", " ", "\n", "²", "٣", "\ud800", "\0"]
EXPRESSION_TEMPLATES = r"""
\frac{#}{#};#^{#};#+#;#-#;# #;(#);(#,#);[#,#);\{#\};|#|;\|#\|;#!;#=#;#<#;#:#;#,#;#\cup #;\pm #;\sqrt[#]{#};
\sum_{k=#}^{#} #;\binom{#}{#};#\%;#^*;\lfloor #\rfloor;\log_{#}(#);\max(#,#);#\bmod #;\int_{#}^{#} # dx;x_{#};f(#);
#\in #;#\approx #;\tan(#);\arcsin(#);\ln(#);\exp(#);\det(#);\Re(#);\Im(#);\coth(#);\gcd(#);\{x \mid #\};#\setminus #;
\begin{pmatrix}#\\#\end{pmatrix};# \text{ or } #;# \text{ and } #""".replace("\n", "").split(";")
LEAVES = r"0 1 2 -1 0.5 9 x n k i \pi \infty \mathbf{A} H \mathbb{R}".split()


def generate_adversarial_responses(sizes=(40, 600, 4900, 19_000, 2**20 - 20)):
    """Yield each repeated pattern at each size: bare, boxed, boxed with balanced brackets, and in a sentence."""
    for pattern in REPEATED_PATTERNS:
        for size in sizes:
            text = pattern * (size // len(pattern))
            balanced = text[: size // 2] + "1" + {"(": ")", "{": "}"}.get(pattern[-1], "") * (size // 2 // len(pattern))
            yield from (text, f"\\boxed{{{text}1}}", f"\\boxed{{{balanced}}}", f"The answer is {text}")


def list_costly_cases():
    """Return (response, gold) pairs that would not finish in pint or SymPy without a limit."""
    units = ["m}^3^3^3^3", "m}^9^9^9", "((km^9)^9)^9}", "cubic km^9 cubed}", "m**m**m}", "km^9 km^9 km^9 km^9 / m^9}"]
    operators = [
        r"\int_0^1 \frac{\sin(x^x)}{1+\tan(x^3)^7} e^{\cos x} dx",
        r"\int_0^1 (x+\sin x)^{500} dx",
        r"\lim_{x \to 0} \frac{\sin(\tan x) - \tan(\sin x)}{x^{900}}",
        r"\sum_{k=1}^{n} k^{900}",
        r"\sum_{k=1}^{\infty} \frac{\sin(k!)}{k^k}",
    ]
    cases = [(rf"5 \text{{ {unit}", r"5 \text{ cm}") for unit in units] + [(operator, "7") for operator in operators]
    return [(f"\\boxed{{{answer}}}", gold) for answer, gold in cases]


def generate_token_sequence(rng):
    return "".join(rng.choices(FUZZ_TOKENS, k=rng.randint(1, 12)))


def generate_expression(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    first, *rest = rng.choice(EXPRESSION_TEMPLATES).split("#")
    return first + "".join(generate_expression(rng, depth - 1) + part for part in rest)


def generate_fuzz_cases(seed, count):
    """Yield `count` random (response, gold) pairs."""
    rng = random.Random(seed)
    for _ in range(count):
        generate_text = rng.choice([generate_token_sequence, generate_expression])
        answer = generate_text(rng)
        gold = rng.choice([rng.choice(GOLDS), generate_text(rng), f"{answer}+0"])
        yield rng.choice([f"\\boxed{{{answer}}}", answer]), gold


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fuzz", type=int, default=30_000)
    adversarial = (
        (response, GOLDS[index % len(GOLDS)]) for index, response in enumerate(generate_adversarial_responses())
    )
    fuzzed = generate_fuzz_cases(1, parser.parse_args().fuzz)
    for title, cases in [("adversarial", adversarial), ("costly", list_costly_cases()), ("fuzzed", fuzzed)]:
        times, errors = [], {}
        for index, (response, gold) in enumerate(cases):
            start_time = perf_counter()
            verdict = grade(response, gold, problem=f"Simplify {response}" if index % 2 else "")
            times.append((perf_counter() - start_time, len(response), response[:50], gold))
            if verdict.status is Status.ERROR:
                errors[verdict.reason[:90]] = (response[:120], gold)
        print(f"{len(times)} {title} responses, {len(errors)} distinct errors. The slowest:")
        for seconds, *case in sorted(times, key=lambda timing: -timing[0])[:8]:
            print(f"  {seconds:.2f} s {case!a}")
        for reason, case in errors.items():
            print(f"  {reason!a} {case!a}")


if __name__ == "__main__":
    main()
