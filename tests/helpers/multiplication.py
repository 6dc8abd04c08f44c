"""Verification of generated long multiplications from their text."""

import re


def extract_integers(text):
    """Return the non-negative integers in `text`."""
    return [int(number) for number in re.findall(r"\d+", text)]


def check_worked_solution(row):
    """Verify every product, carry, partial product and sum of a solution. benchmarks/data.py uses this too."""
    left, right = extract_integers(row["problem"])
    *lines, last_line = row["solution"].split("\n")
    total, addends = 0, []
    for line in lines:
        operands, *steps = map(extract_integers, line.split(". "))
        factor = int(str(operands[1])[0])
        digits, carry = "", 0
        for digit in reversed(str(left)):
            step, product = steps.pop(0), int(digit) * factor
            carry_step = [carry, product + carry] if carry else []
            assert step == [int(digit), factor, product, *carry_step]
            carry, digits = step[-1] // 10, str(step[-1] % 10) + digits
        value = int(f"{carry}{digits}{str(operands[1])[1:]}")
        sum_steps = [[total, value, total + value]] if total else []
        assert operands[0] == left and steps == [[value], *sum_steps]
        total += value
        addends.append(operands[1])
    assert sum(addends) == right and extract_integers(last_line) == [total] == [int(row["answer"])] == [left * right]
