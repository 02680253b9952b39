"""The documents of the small tasks beside this file."""

import datasets

QUESTIONS = [
    {"question": "the cat sat on", "choices": ["the mat", "the dog", "rain"], "gold": 0},
    {"question": "the dog ran in", "choices": ["hello world", "the rain", "the"], "gold": 1},
    {"question": "dogs, café 東京 🙂", "choices": ["bark", "bark then", "a"], "gold": 0},
    {"question": "hello\n", "choices": ["cat", "mat", "world"], "gold": 2},
]
STORIES = [
    {"text": "the cat sat"},
    {"text": "the dog ran in the rain, and then dogs bark at the world. " * 12},
]
MINIMAL_PAIRS = [
    {"sentence_good": "The dogs bark at Zoë.", "sentence_bad": "The dogs barks at Zoë."},
    {"sentence_good": "A cat was seen.", "sentence_bad": "A cat was arrived."},
]


def minimal_pairs(**_):
    return {"test": datasets.Dataset.from_list(MINIMAL_PAIRS)}


def questions(**_):
    return {"test": datasets.Dataset.from_list(QUESTIONS)}


def stories(**_):
    return {"test": datasets.Dataset.from_list(STORIES)}
