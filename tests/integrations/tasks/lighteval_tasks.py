"""Small tasks for `lighteval --custom-tasks`, over the folder that $PETS names."""

import os

from lighteval.metrics.dynamic_metrics import LogLikelihoodAccMetric
from lighteval.metrics.metrics import Metrics
from lighteval.metrics.normalizations import LogProbPMINorm, LogProbTokenNorm
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc


def to_doc(row, task_name):
    return Doc(
        task_name=task_name,
        query=row["question"],
        choices=[f" {choice}" for choice in row["choices"]],
        gold_index=row["gold"],
        unconditioned_query="then",
    )


def task(name, *metrics):
    return LightevalTaskConfig(
        name=name,
        prompt_function=to_doc,
        hf_repo=os.environ["PETS"],
        hf_subset="default",
        hf_avail_splits=["test"],
        evaluation_splits=["test"],
        metrics=metrics,
        generation_size=10,
        stop_sequence=["a"],
    )


TASKS_TABLE = [
    task("pets_choice", Metrics.loglikelihood_acc, LogLikelihoodAccMetric(LogProbTokenNorm())),
    task("pets_pmi", LogLikelihoodAccMetric(LogProbPMINorm())),
    task("pets_generation", Metrics.exact_match),
    task("pets_rolling", Metrics.bits_per_byte),
]
