"""The math answer checker: extract the answer from a response, and compare it with the gold (reference) answer.

`grading.grade` is the entry point. Each module imports only from its own stage or an earlier one:

parsing      tree, notation, normalization, tokens, parser
evaluation   arithmetic, evaluation
settings     rules (the user's), criteria (the problem's)
equivalence  forms, labels, plus_minus, intervals, regions, expression_equivalence, structure_equivalence, families
SymPy        symbolic, calculus
answer text  units, prose, qualifiers, chemistry, choices, literals, extraction, answers
verdict      matching, restatement, grading; sympy_export
"""
