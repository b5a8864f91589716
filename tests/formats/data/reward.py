def length(completions, **fields):
    return [len(text) for text in completions]
