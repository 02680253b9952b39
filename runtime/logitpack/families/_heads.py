"""Reads which head a checkpoint was saved with, from the class that its config.json names."""

from dataclasses import replace

from logitpack.families._config import Config
from logitpack.families._family import Family, Projection


def with_saved_head(config: Config, family: Family) -> Family:
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if name.endswith("Model") and not name.endswith("HeadModel"):
        return replace(family, may_lack_head=True)
    if not name.endswith("ForSequenceClassification"):
        return family
    if family.architecture.encoder:
        config.refuse("architectures", "only the classifiers of decoder-only models are supported")
    labels = _labels(config)
    return replace(
        family,
        labels=labels,
        projection=Projection("score.weight", len(labels)),
        unused=(*family.unused, family.source("head").module),
    )


def _labels(config: Config) -> tuple[str, ...]:
    names = {str(index): str(name) for index, name in config.section("id2label").items()}
    count = config.size("num_labels", default=len(names) or 2)
    if len(names) != count:
        return tuple(f"LABEL_{index}" for index in range(count))
    if names.keys() != set(map(str, range(count))):
        config.refuse("id2label", f"its keys must be the numbers from 0 to {count - 1}")
    return tuple(names[str(index)] for index in range(count))
