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


def questions(**_):
    return {"test": datasets.Dataset.from_list(QUESTIONS)}


def stories(**_):
    return {"test": datasets.Dataset.from_list(STORIES)}
