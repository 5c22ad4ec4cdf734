"""Keeps other libraries from saving one rank's share of a table as if it were the whole table.

They write one file, from one rank, and offer no hook to a module. So the functions here search the
call stack for them. `torch.save` on each rank and `torch.distributed.checkpoint` are left alone.
"""

from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

from rowsparse.torch.ranks.callers import callers

ONLY_A_SHARE = (
    "this would save only one rank's rows of a sharded table; save with "
    "rowsparse.torch.save_checkpoint, or through rowsparse.torch.lightning.SparseDDPStrategy or "
    "rowsparse.torch.transformers.SparseTrainer, which gather the model's tables"
)
_LIGHTNING = "lightning.", "pytorch_lightning.", "lightning_fabric."


def _callers() -> Iterator[tuple[str, str, FrameType]]:
    """Yield the module, the function and the frame of each caller, from the innermost one."""
    for frame in callers():
        yield frame.f_globals.get("__name__") or "", frame.f_code.co_name, frame


def refuse_lightning_checkpoint() -> None:
    """Raise if Lightning is collecting a checkpoint that only rank 0 will write.

    All ranks collect it, so all raise. A strategy that has its own way to save is trusted.
    """
    for module, function, frame in _callers():
        if function == "dump_checkpoint" and module.startswith(_LIGHTNING):
            save = type(frame.f_locals["self"].trainer.strategy).save_checkpoint
            if save.__module__.endswith("strategies.strategy"):
                raise ValueError(ONLY_A_SHARE)


def _refuse_one_file() -> None:
    """Raise if safetensors, a `save_pretrained`, Lightning or `Trainer` is writing a file."""
    for module, function, _ in _callers():
        if module.startswith("torch.distributed.checkpoint"):
            return
        if (
            module.startswith("safetensors.")
            or function == "save_pretrained"
            or (function == "_atomic_save" and module.startswith(_LIGHTNING))
            or (function, module) == ("_save_optimizer_and_scheduler", "transformers.trainer")
        ):
            raise ValueError(ONLY_A_SHARE)


class SavedShare:
    """A mixin for a tensor in a `state_dict` that stands for one of several shares of a table.

    It checks the caller in each method through which a writer of files first reaches the values.
    """

    __slots__ = ()

    def _checked(self) -> Any:
        _refuse_one_file()
        return super()

    def storage(self) -> Any:
        return self._checked().storage()

    def untyped_storage(self) -> Any:
        return self._checked().untyped_storage()

    def contiguous(self, *args: Any, **options: Any) -> Any:
        return self._checked().contiguous(*args, **options)


@cache
def dtensor_share() -> Any:
    """Return the `DTensor` that is a `SavedShare`. It is pickled as a plain `DTensor`."""
    from torch.distributed.tensor import DTensor  # imported late, since that takes a second

    class ShareOfRows(SavedShare, DTensor):
        __slots__ = ()

        def to_local(self, **options: Any) -> Any:
            return self._checked().to_local(**options)

        def __deepcopy__(self, memo: Any) -> Any:
            copied = self.detach().__deepcopy__(memo)  # type: ignore[no-untyped-call]
            copied.__class__ = type(self)
            return copied

        def __reduce_ex__(self, protocol: Any) -> Any:
            _refuse_one_file()
            return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    # `async_save` copies the attributes that this names, and no others. In the class statement it
    # would add new slots, and a `DTensor` could then not take this class.
    ShareOfRows.__slots__ = DTensor.__slots__  # type: ignore[assignment]
    return ShareOfRows
