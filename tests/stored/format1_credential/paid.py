def paid(completion, completion_ids, headers):
    return sum(completion_ids) % 97 / 97
