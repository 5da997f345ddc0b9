"""The choices that a run must keep from its first step to its last, though a later release may make them otherwise.

To change one, raise `records.FORMAT`, and override it in `migration.py` for the runs that began before.
"""

from collections.abc import Callable, Mapping

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from liger_dist.commands import adapters
from liger_dist.commands.models import AutoClass, text_path
from liger_dist.commands.train import documents, pretrained, sequence
from liger_dist.commands.train.balance import Balance
from liger_dist.commands.train.data.batches import spread
from liger_dist.commands.train.data.encode import Encoder
from liger_dist.commands.train.data.rows import Layout
from liger_dist.commands.train.data.samples import Sample
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.job import Origin, Stored, TrainingRecipe
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.records import FORMAT
from liger_dist.report import say

Targets = dict[str, str | list[str] | None]


class Rules:
    source: type[Source] = Source
    layout: type[Layout] = Layout
    encoder: type[Encoder] = Encoder
    packs_experts = True  # whether --qlora has the experts in 4 bits

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    @staticmethod
    def of(origin: Origin) -> "Rules":
        if origin.format == FORMAT:
            return Rules(origin)
        from liger_dist.commands.train import migration

        return migration.RULES[origin.format](origin)

    def auto_class(self, config: PreTrainedConfig) -> AutoClass:
        return pretrained.auto_class(config)

    def with_ties(self, model: Stored, recipe: TrainingRecipe) -> Stored:
        """Weights that the config ties stay apart if the files have them apart."""
        return model

    def freeze(self, model: PreTrainedModel) -> PreTrainedModel:
        """Freeze what text never reaches, such as a vision tower, so that weight decay leaves it alone."""
        for parameter in set(model.parameters()) - set(text_path(model).parameters()):
            parameter.requires_grad_(False)
        return model

    def lora_targets(self, options: Options, model: PreTrainedModel, stored: Stored | None) -> Targets:
        """The arguments of `LoraConfig` that choose the weights for new adapters."""
        # What the files lack is drawn at random. Frozen, it would stay noise, and the adapter alone would not have it.
        new = {name.rpartition(".")[0] for name in pretrained.missing_weights(stored, model)} if stored else ()
        targets = adapters.targets_for(model, options.targets, options.lora_dropout or 0.0)
        return targets | {"modules_to_save": sorted(new) or None}

    def joining(
        self, options: Options, configs: Mapping[str, PreTrainedConfig], recipe: TrainingRecipe
    ) -> tuple[bool, bool]:
        """Return `as_documents` and `joined` for `Data`. The ranks may still turn `joined` off."""
        verdicts = {name: documents.examine(options, self._origin, config, recipe) for name, config in configs.items()}
        sequence.check(options, configs[options.model], verdicts[options.model])
        # A pack's many short rows would each be padded to its longest, which costs more than a mask for the pack does.
        packs = options.pack and not any(each.why_not_exact for each in verdicts.values())
        for name, each in verdicts.items():
            if reason := each.why_not_fast if packs or not options.pack else each.why_not_exact:
                documents.note_layout(name, reason, packs)
                return packs, False
        return True, True

    def shares(self, samples: list[Sample], recipe: TrainingRecipe, joined: bool) -> list[list[list[Sample]]]:
        """The samples of each forward of each group of ranks."""
        most = None if joined and not recipe.micro_batch_given else recipe.micro_batch_size
        return spread(samples, recipe.groups, recipe.forwards, most)

    def balance(self, name: str, config: PreTrainedConfig, forward: Callable[[], ModelOutput]) -> Balance | None:
        """A router's balancing loss over the whole step, or None to keep the model's own, which is of each forward."""
        if not (balance := Balance.of(config, forward())):
            say(f"note: the router's loss of {name} is its own, and is that of each forward, not of the step")
        return balance
