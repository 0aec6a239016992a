"""Any of timm's networks as a backbone."""

from __future__ import annotations

import json
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ...util.config.spec import ModelSpec
from ...util.errors import UserError
from .backbone import Backbone
from .pixels import Pixels, as_tokens
from .program import Batch, Program, Segment, is_under

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def timm_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Arguments for `timm.create_model`. A stored description can name no file to open."""
    import timm

    name, fed = spec.timm.timm_model, spec.preprocessing
    if not timm.is_model(name):
        raise UserError(f"timm {timm.__version__} has no model {name}. Upgrade timm.")
    stored = json.loads(spec.timm.timm_args).items()
    arguments = {k: v for k, v in stored if not k.startswith(("pretrained", "checkpoint", "cache"))}
    made_for = timm.get_pretrained_cfg(name)
    if "img_size" in arguments or (made_for and made_for.fixed_input_size):
        arguments["img_size"] = (
            fed.input_size[0] if len(set(fed.input_size)) == 1 else fed.input_size
        )
    return {**arguments, "in_chans": fed.in_chans, "num_classes": len(spec.classes)}


def create(spec: ModelSpec, **more: Any) -> Any:
    import timm

    try:
        with torch.device("cpu"):  # Many of them compute with tensors as they are built.
            return timm.create_model(spec.timm.timm_model, **{**timm_arguments(spec), **more})
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        size = "x".join(map(str, spec.preprocessing.image_shape))
        raise UserError(f"{spec.backbone} cannot be built for {size} input: {error}") from error


class TimmBackbone(Backbone):
    """It shares the model's tables of layers and tensors, so every name is timm's own."""

    model: Any
    pixels: Pixels

    def __init__(self, spec: ModelSpec, dropout: float = 0.0, drop_path: float = 0.0) -> None:
        super().__init__(spec)
        rates = {"drop_rate": dropout, "drop_path_rate": drop_path}
        model = vars(self)["model"] = create(spec, **{k: v for k, v in rates.items() if v})
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(model)[table]
        self.width = self.head_width = (
            getattr(model, "head_hidden_size", None) or model.num_features
        )
        heads = model.get_classifier()
        heads = heads if isinstance(heads, (tuple, list)) else [heads]
        self.heads = [name for name, x in model.named_modules() if any(x is head for head in heads)]
        self.head_name = self.heads[0] if self.heads else ""
        self.internal_loss = getattr(model, "get_internal_loss", None)
        # timm's containers run all their children, so this one lives outside the tables.
        vars(self)["pixels"] = Pixels(spec.preprocessing)
        if spec.preprocessing.input_size != tuple(model.pretrained_cfg.get("input_size", ())[1:]):
            self._check_input()

    def train(self, mode: bool = True) -> Any:
        self.model.train(mode)
        return super().train(mode)

    def initialise(self) -> None:
        """timm's own start stands."""

    def head_parts(self) -> Sequence[str]:
        return self.heads

    def undecayed(self) -> Sequence[str]:
        return list(getattr(self.model, "no_weight_decay", list)())

    def layer_groups(self) -> list[Sequence[str]]:
        """As in timm's own layer decay, the last group is the top if it holds the head."""
        from timm.models import group_parameters

        found = group_parameters(self.model, self.model.group_matcher(coarse=False))
        groups: list[Any] = [
            [x for x in found[n] if not is_under(x, self.heads)] for n in sorted(found)
        ]
        return groups[:-1] if len(groups[-1]) < len(found[max(found)]) else groups

    def repeated_blocks(self) -> list[nn.Module]:
        """The innermost compound members of its containers."""

        def within(module: nn.Module) -> list[nn.Module]:
            found = []
            for child in module.children():
                compound = any(True for layer in child.children() for _ in layer.parameters())
                is_block = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
                inner = within(child)
                found += inner if len(inner) > 1 or not (compound and is_block) else [child]
            return found

        return within(self.model)

    def linear_layers(self) -> dict[str, nn.Module]:
        """Some attention layers read a weight and go round its module. An adapter would be lost."""
        layers, called = super().linear_layers(), set()
        hooks = [x.register_forward_hook(lambda x, *_: called.add(x)) for x in layers.values()]
        self._try()
        for hook in hooks:
            hook.remove()
        return {name: layer for name, layer in layers.items() if layer in called}

    def recompute(self) -> None:
        try:
            self.model.set_grad_checkpointing(True)
        except (AssertionError, AttributeError) as error:
            raise UserError(
                f"--grad_checkpointing is refused: {self.spec.backbone} has none."
            ) from error

    def check_linear_head(self, flag: str) -> None:
        head = self.get_submodule(self.head_name)
        if (
            len(self.heads) != 1
            or not isinstance(head, (nn.Linear, nn.Conv2d))
            or head.bias is None
        ):
            raise UserError(f"{flag} needs one linear head, which {self.spec.backbone} lacks.")

    def feature_segments(self, pool: str | None = None) -> list[Segment]:
        prefix = getattr(self.model, "num_prefix_tokens", 0)
        if pool == "cls" and not (prefix and getattr(self.model, "cls_token", None) is not None):
            raise UserError(f"--pool cls is refused: {self.spec.backbone} has no class token.")

        def pooled(_: Tensor, batch: Batch) -> Tensor:
            x = self._map(batch["images"])
            if pool == "cls" or (pool and prefix and self.model.global_pool == "token"):
                return (x[:, 0] if pool == "cls" else x[:, prefix:].mean(1)).float()
            return self.model.forward_head(x, pre_logits=True).flatten(1).float()

        return [Segment("head", pooled, [""], ["images"])]

    def token_segments(self) -> list[Segment]:
        def tokens(_: Tensor, batch: Batch) -> Tensor:
            x = self._map(batch["images"])
            result = as_tokens(self._planes(x))
            if x.ndim == 3 and getattr(self.model, "global_pool", None) == "token":
                result = torch.cat([x[:, :1].float(), result[:, 1:]], dim=1)
            return result

        return [Segment("head", tokens, [""], ["images"])]

    def token_layout(self) -> tuple[tuple[int, int], int]:
        _, width, down, across = self._planes(self._try()).shape
        return (down, across), width

    def _planes(self, x: Tensor) -> Tensor:
        """[rows, width, down, across], from any of timm's layouts."""
        if x.ndim == 4:
            return x if x.shape[1] == self.model.num_features else x.permute(0, 3, 1, 2)
        places = x[:, getattr(self.model, "num_prefix_tokens", 0) :].transpose(1, 2)
        height, width = self.spec.preprocessing.input_size
        down = round((places.shape[2] * height / width) ** 0.5)
        if places.shape[2] % down:
            raise UserError(
                f"the tokens of {self.spec.backbone} lie on no grid, which --teacher needs."
            )
        return places.unflatten(2, (down, -1))

    def logits(self) -> Program:
        def whole(_: Tensor, batch: Batch) -> Tensor:
            return self.model(self._input(batch["images"])).float()

        return Program(self, [Segment("head", whole, [""], ["images"])])

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        x = self._map(images)
        logits = {"logits": self.model.forward_head(x)} if self.spec.classes else {}
        return {**logits, "features": self.model.forward_head(x, pre_logits=True).flatten(1)}

    def descriptor(self, features: Tensor) -> Tensor:
        """A small CNN's last features know little but its classes. Its stages know the look."""
        return torch.cat([*self._statistics, features], dim=1)

    def describing(self) -> Backbone:
        def note(_: nn.Module, __: Any, x: Any) -> None:
            if isinstance(x, Tensor) and x.ndim == 4:
                mean = (x := x.float()).mean((2, 3), keepdim=True)
                std = ((x - mean) ** 2).mean((2, 3)).sqrt()
                self._statistics += [mean.flatten(1), std]

        modules = dict(self.model.named_modules())
        for stage in getattr(self.model, "feature_info", ()):
            if stage["module"] in modules:
                modules[stage["module"]].register_forward_hook(note)
        return self

    def _input(self, images: Tensor) -> Tensor:
        return self.pixels.to(images.device)(images)

    def _map(self, images: Tensor) -> Tensor:
        self._statistics: list[Tensor] = []
        return self.model.forward_features(self._input(images))

    def _try(self) -> Tensor:
        with torch.no_grad(), torch.device("cpu"):
            self.eval()
            x = self._map(torch.zeros(1, *self.spec.preprocessing.image_shape))
        self.train()
        return x

    def _check_input(self) -> None:
        """Most networks learn only in a pass that an image is too small or does not divide."""
        try:
            self._try()
        except (AssertionError, RuntimeError, ValueError) as error:
            size = " ".join(map(str, self.spec.preprocessing.input_size))
            raise UserError(
                f"{self.spec.backbone} cannot take --input_size {size}: {error}"
            ) from error
