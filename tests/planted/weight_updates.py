"""The ways in which a running engine gets new weights. `Extension.update` applies one in each worker."""

import ctypes
import threading
from pathlib import Path

import torch
from safetensors.torch import load_file


def _each_norm(write):
    def way(worker, values):
        for name, weight in list(worker.get_model().named_parameters()):
            if "norm" in name:
                owner, _, attribute = name.rpartition(".")
                write(
                    weight, values[name].to(weight.device), worker.get_model().get_submodule(owner), attribute
                )

    return way


def _vllms_loader(weight, value, *_):
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    default_weight_loader(weight, value)


def _raw_pointer(weight, value, *_):
    """As another process or a network card would. The stand-in's memory is the CPU's."""
    torch.accelerator.synchronize()
    source = value.cpu()
    ctypes.memmove(weight.data_ptr(), source.data_ptr(), weight.nbytes)


def _new_parameter(weight, value, module, attribute):
    fresh = torch.nn.Parameter(value, requires_grad=False)
    vars(fresh).update(vars(weight))
    setattr(module, attribute, fresh)


def _on_a_thread(worker, values):
    def write():
        torch.accelerator.set_device_index(worker.device.index)
        WAYS["data.copy_"](worker, values)

    thread = threading.Thread(target=write)
    thread.start()
    thread.join()


def _inner(values):
    return [(name.removeprefix("model."), x) for name, x in values.items() if name.startswith("model.")]


WAYS = {
    "data.copy_": _each_norm(lambda weight, value, *_: weight.data.copy_(value)),
    "copy_ in inference mode": torch.inference_mode()(_each_norm(lambda w, value, *_: w.copy_(value))),
    "default_weight_loader": _each_norm(_vllms_loader),
    "load_weights": lambda worker, values: worker.get_model().load_weights(values.items()),
    "an inner load_weights": lambda worker, values: worker.get_model().model.load_weights(_inner(values)),
    "load_state_dict": lambda worker, values: worker.get_model().load_state_dict(
        {name: x for name, x in values.items() if "norm" in name}, strict=False
    ),
    "a raw pointer": _each_norm(_raw_pointer),
    "another thread": _on_a_thread,
    "new data": _each_norm(lambda weight, value, *_: setattr(weight, "data", value)),
    "a new parameter": _each_norm(_new_parameter),
}


@torch.no_grad()
def update(worker, way, checkpoint):
    WAYS[way](worker, load_file(Path(checkpoint, "model.safetensors")))
    torch.accelerator.synchronize()


class Extension:
    """Naming this as vLLM's worker extension makes `update` a remote call."""

    update = update
