"""The examples of docs/lm-eval.md."""

import re
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "lm-eval.md"
MODEL = "HuggingFaceTB/SmolLM2-135M"


def examples(language, containing):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    found = [block.replace("\\\n", "") for block in blocks if containing in block]
    assert found
    return found


def replaced(example, replacements):
    for old, new in replacements.items():
        example = example.replace(old, str(new))
    return example


def words(command, replacements):
    return [replaced(word, replacements) for word in shlex.split(command)]
