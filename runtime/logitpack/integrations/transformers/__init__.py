"""A model that code written for transformers can call. See docs/migrating.md."""

from logitpack.integrations.transformers.model import LogitpackModel

AutoModelForCausalLM = AutoModelForSeq2SeqLM = LogitpackModel

__all__ = ["AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "LogitpackModel"]
