"""Models and state dicts inside the wrappers of training."""

import pytest
import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DataParallel, DistributedDataParallel

import logitpack
from tests.checkpoints.support import assert_same_model, copied, load, rewrite, trained
from tests.support.models import tiny_checkpoint, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def compiled(module):
    return torch.compile(module, backend="eager")


def sharded(module):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)


# name: (the wrappers of each layer, those of the whole model), from the inside out
NESTINGS = {
    "data-parallel": ([], [DataParallel]),
    "ddp": ([], [DistributedDataParallel]),
    "compiled-ddp": ([], [DistributedDataParallel, compiled]),
    "ddp-compiled": ([checkpoint_wrapper, compiled], [compiled, DistributedDataParallel]),
    "fsdp": ([checkpoint_wrapper, sharded], [sharded, compiled]),
}


@pytest.fixture(scope="module", autouse=True)
def _one_process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def wrapped(model, nesting):
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    inner, outer = NESTINGS[nesting]
    for wrap in inner:
        for index, layer in enumerate(layers):
            layers[index] = wrap(layer)
    for wrap in outer:
        model = wrap(model)
    return model


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("with_adapter", [False, True])
def test_updates_and_copies(nesting, with_adapter):
    def make():
        if with_adapter:
            return trained("llama", overrides={"seed": 5}, modules_to_save=["lm_head"])
        return tiny_model("llama", seed=5)

    reference, live = make(), wrapped(make(), nesting)
    config = reference.peft_config["default"] if with_adapter else None
    assert_same_model(logitpack.from_transformers(live, backend="torch"), reference)
    # Some wrappers leave their part out of a state dict's names, but none out of a parameter's.
    for tensors in live.state_dict(), dict(live.named_parameters()):
        model = load(tiny_checkpoint("llama", None))
        model.update_weights(tensors, lora_config=config)
        assert_same_model(model, reference)


def test_files_that_were_saved_from_a_wrapper(tmp_path):
    folder = copied("llama", tmp_path / "model", seed=5)
    reference = trained("llama", overrides={"seed": 5})
    reference.save_pretrained(folder)
    for name in "model.safetensors", "adapter_model.safetensors":
        rewrite(folder / name, lambda old: {f"module._orig_mod.{k}": v for k, v in old.items()})
    updated = load(tiny_checkpoint("llama"))
    updated.update_weights(folder)
    for model in load(folder), updated:
        assert_same_model(model, reference)


def test_two_values_for_one_weight_are_refused():
    tensors = {"model.norm.weight": torch.ones(48), "module.model.norm.weight": torch.zeros(48)}
    with pytest.raises(logitpack.InputError, match="name the same weight"):
        load(tiny_checkpoint("llama", None)).update_weights(tensors)


def test_a_wrapper_around_something_else_is_refused():
    with pytest.raises(logitpack.InputError, match="expected a transformers model, not Linear"):
        logitpack.from_transformers(DataParallel(torch.nn.Linear(2, 2)))
