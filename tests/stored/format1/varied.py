def varied(completion, completion_ids):
    return sum(completion_ids) % 97 / 97
