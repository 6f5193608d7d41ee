"""The engine behind a MODEL from an earlier pack's file, shared by all clones of that MODEL."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch

from ..arch.base import Network
from ..arch.dispatch import has_control, require_finite, run_on_engine
from ..bridge import folders, unsupported
from ..bridge.feedback import check_cancel
from ..bridge.load.managed_engine import ManagedEngine
from ..bridge.load.patch_identity import PatchStack
from ..export.validate import relative_error
from ..export.weights.sources import PREFIX, WeightPatcher
from ..refit.patched_engine import Compute, PatchedEngine
from ..runtime.bundle.legacy import LegacyFile
from ..runtime.errors import UnsupportedError
from ..runtime.program.runner import Runner
from ..runtime.splitter import Call
from .architecture import LegacyArchitecture
from .plan import open_plan
from .prediction import PredictionCheck
from .source import Source

# The same weights give the same result but for the rounding of fused layers: what export allows a 16-bit engine.
_SAME_RESULT = 0.015


class LegacyEngine(ManagedEngine):
    prediction: PredictionCheck | None = None

    def __init__(self, file: LegacyFile, plan: Runner, architecture: LegacyArchitecture, source: Source | str) -> None:
        """`plan` is the file's, loaded. Where there is no `source`, that argument says why."""
        super().__init__(architecture, file.plan.length)
        self._file, self._source = file, source
        self._inputs, self._profile = architecture.inputs, architecture.profile()
        self._proven: set[str] = set()
        owners = {weight.plan_name: key.removeprefix(PREFIX) for key, weight in file.weight_map.items()}
        self._owner = functools.partial(_owner, owners)
        self.resident = PatchedEngine(plan, {}, self._owner)

    def load(self, network: Network, device: torch.device, room: float) -> bool:
        """These plans hold all of their weights, so none can be streamed."""
        if self.resident is not None:
            return False
        self.resident = PatchedEngine(open_plan(self._file, device, folders.cache()), {}, self._owner)
        return True

    def run(self, call: Call) -> torch.Tensor:
        with self.reported(call):
            return self._run(call)

    def _run(self, call: Call) -> torch.Tensor:
        found = [
            *unsupported.in_options(call.get("transformer_options", {}), self.architecture),
            *unsupported.in_arguments({name: call[name] for name in call if name != "control"}, self.architecture),
        ]
        self.refuse(found + ["the input 'control' (a ControlNet or T2I-Adapter)"] * has_control(call))
        run = functools.partial(run_on_engine, self.architecture, None, self.runner, self._profile)
        output = run(call)
        require_finite(output, call, f"Export the checkpoint again, or {self.use_accelerate}.")
        if self.prediction is not None:
            self.prediction.require_match(run, call)
        return output

    def weight_layouts(self) -> Mapping[str, torch.Tensor]:
        return self._checkpoint().layouts

    def base_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        weights = self._checkpoint().weights()
        return {name: weights[name].to(self._inputs.dtype) for name in names}

    def require_patchable(self, keys: Sequence[str]) -> None:
        layouts = self.weight_layouts()
        if unmapped := [
            key for key in keys if key.removeprefix(PREFIX) in layouts and key not in self._file.weight_map
        ]:
            raise UnsupportedError(
                f"The weight map of {self._file.path.name} lacks {len(unmapped)} of the {len(keys)} weights to be "
                f"patched, such as '{unmapped[0]}'. Export the checkpoint again: the new file takes patches to any."
            )

    def _refit(self, resident: PatchedEngine, wanted: Mapping[str, PatchStack], patching: WeightPatcher) -> None:
        changes = resident.changes_for(wanted)
        self.require_patchable([PREFIX + name for name in changes])
        source, dtype = self._checkpoint(), self._inputs.dtype
        base = source.weights()

        def compute(name: str, stack: PatchStack | None) -> dict[str, torch.Tensor]:
            if name not in base:
                raise UnsupportedError(f"The refit needs '{name}', which {source.path} lacks. Export it again.")
            weight = patching.patched(name, base[name].to(dtype), stack.patches if stack else ())
            mapped = self._file.weight_map[PREFIX + name]
            weight = weight.permute(*reversed(range(weight.ndim))) if mapped.transposed else weight
            return {mapped.plan_name: weight.to(dtype).reshape(mapped.shape).contiguous()}

        self._prove_source(resident, [name for name in changes if name not in self._proven], compute)
        resident.apply(wanted, compute, check_cancel)

    def _prove_source(self, resident: PatchedEngine, keys: Sequence[str], compute: Compute) -> None:
        """The file has only its checkpoint's name. The right one's weights leave the engine's result as it is."""
        if not keys:
            return
        probe = self._inputs.probe()
        before = resident.runner.run(dict(probe))
        resident.send_again(keys, compute, check_cancel)
        change = relative_error(resident.runner.run(dict(probe)), before)
        if not change <= _SAME_RESULT:
            raise UnsupportedError(
                f"{self._checkpoint().path} is not the checkpoint that {self._file.path.name} was exported from: its "
                f"weights change the engine's result by {change:.3f}, and the limit is {_SAME_RESULT}. "
                "Put the right file under that name, or export again."
            )
        self._proven.update(keys)

    def _checkpoint(self) -> Source:
        if isinstance(self._source, str):
            raise UnsupportedError(
                f"{self._file.path.name} cannot take a LoRA or a merge: {self._source}. Export the checkpoint again "
                "with LoRA support. If a LoRA is only for the text encoder, give its node the checkpoint's MODEL, and "
                "the sampler the engine."
            )
        return self._source


def _owner(owners: Mapping[str, str], plan_name: str) -> str:
    if plan_name not in owners:
        raise UnsupportedError(
            f"The engine can take this patch only along with its weight '{plan_name}', which its weight map "
            "lacks. Export the checkpoint again: the new file takes patches to any weight."
        )
    return owners[plan_name]
