"""The accuracy of `/v1/decisions` on a multiple-choice task, through OpenAI's client.

Each document of an lm-eval task becomes one choice. Its text is the input, without the task's own
"Question:" and "Answer:", and its answers are the values. So the figure can stand beside the `acc`
that `logitpack eval` gives for the same task and model.
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

import openai
import typer
from lm_eval.tasks import TaskManager

from benchmarks.server import running_server

_INSTRUCTIONS = "What is the answer to this question?"


class _Document(NamedTuple):
    text: str
    choices: list[str]
    answer: str


def _documents(name: str, include_path: Path | None, limit: int | None) -> list[_Document]:
    manager = TaskManager(include_path=include_path)
    if name not in manager.all_tasks:
        sys.exit(f"{name} is not an lm-eval task; see --include-path")
    documents = []
    for task in manager.load(name)["tasks"].values():
        if task.OUTPUT_TYPE != "multiple_choice":
            sys.exit(f"{name} is not a multiple-choice task")
        for row in islice(task.eval_docs, limit):
            text, target = task.doc_to_text(row), task.doc_to_target(row)
            if not isinstance(text, str):
                sys.exit(f"{name} has a context for each answer; give a task with one question")
            text = text.removeprefix("Question:").removesuffix("Answer:").strip()
            choices = task.doc_to_choice(row)
            answer = target if isinstance(target, str) else choices[target]
            # The protocol refuses an answer that is listed twice.
            documents.append(_Document(text, list(dict.fromkeys(choices)), answer))
    return documents


def _is_right(client: openai.OpenAI, model: str, document: _Document) -> bool:
    decision = client.decisions.create(
        model=model,
        input=document.text,
        questions=[
            {
                "type": "choice",
                "instructions": _INSTRUCTIONS,
                "choices": [{"value": each} for each in document.choices],
            }
        ],
    )
    (answer,) = decision.answers
    return answer.type == "choice" and answer.choice == document.answer


def _accuracy(results: list[bool]) -> str:
    share = sum(results) / len(results)
    error = math.sqrt(share * (1 - share) / len(results))
    return f"{sum(results):,} of {len(results):,} right, {share:.1%} (standard error {error:.1%})"


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    task: Annotated[str, typer.Option(help="A multiple-choice task of lm-eval's.")] = "arc_easy",
    include_path: Annotated[Path | None, typer.Option(help="A folder of more tasks.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Documents.")] = None,
    tuned_on: Annotated[
        int, typer.Option(min=0, help="The prompt was chosen on this many first documents.")
    ] = 150,
    decision_template: Annotated[Path | None, typer.Option(help="As for the server.")] = None,
    clients: Annotated[int, typer.Option(min=1)] = 16,
) -> None:
    """Ask a server on the torch back end, in float32, for one decision about each document."""
    documents = _documents(task, include_path, limit)
    flags = ["--backend", "torch", "--dtype", "float32"]
    if decision_template:
        flags += ["--decision-template", str(decision_template)]
    with (
        running_server(model, *flags) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        results = list(pool.map(lambda each: _is_right(client, model, each), documents))
    print(f"{model}, {task}: {_accuracy(results)}")
    if 0 < tuned_on < len(results):
        print(f"Without the first {tuned_on}: {_accuracy(results[tuned_on:])}")


if __name__ == "__main__":
    typer.run(main)
