"""What the fused code knows of one family: its plan, its classes and the code that it stands in for."""

import inspect
import sys
from typing import Any

import torch

from tpembed._dtypes import matmul_dtype
from tpembed.models._decoder._stock_code import StockCode
from tpembed.models._plan import ModelPlan
from tpembed.nn._hooks import has_hooks
from tpembed.nn._mixins import PickledPlain, unmixed
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.norm._rms_norm import Form, normalize


class Family:
    """Built from a fresh decoder, whose classes are therefore transformers' own."""

    def __init__(self, decoder: Any, plan: ModelPlan) -> None:
        from transformers import modeling_outputs
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        assert plan.layer is not None
        self.plan, roles = plan.layer, plan.attention_roles
        self.modeling: Any = sys.modules[type(decoder).__module__]
        self.layer_class, self.norm_class = type(decoder.layers[0]), type(decoder.norm)
        self.output_class = getattr(
            modeling_outputs, "MoeModelOutputWithPast" if self.plan.has_experts else "BaseModelOutputWithPast"
        )
        self.rotary_class = type(decoder.rotary_emb)
        self.attention_class = type(getattr(decoder.layers[0], self.plan.attention))
        # It depends on the version of transformers.
        arguments = inspect.signature(type(decoder).forward).parameters
        self.cache_name = "cache" if "cache" in arguments else "past_key_values"

        self.projections = [name for name, role in roles.items() if role in ("query", "key_value", "query_key_value")]
        (self.output,) = [name for name, role in roles.items() if role == "output"]
        self.head_norms = [name for name, role in roles.items() if role == "head_norm"]
        self.joint_norms = [name for name, role in roles.items() if role in ("query_norm", "key_norm")]
        self.layer_norms = [name for name in (*self.plan.before, *self.plan.after) if name is not None]

        functions = self.modeling.ALL_ATTENTION_FUNCTIONS
        classes = [self.attention_class, *[self.norm_class] * bool(self.head_norms or self.joint_norms)]
        self.attention_code = StockCode(self.modeling, classes, [(functions, "sdpa")])
        self.layer_code = StockCode(self.modeling, [self.layer_class, self.norm_class])
        self.decoder_code = StockCode(self.modeling, [type(decoder)], [(ALL_MASK_ATTENTION_FUNCTIONS, "sdpa")])

    def __deepcopy__(self, memo: object) -> "Family":
        return self

    def change_in_norm(self, name: str, norm: Any) -> str | None:
        """Why the norm must be called as a module, if it must. One that FSDP wraps alone has another class."""
        if unmixed(type(norm)) is not self.norm_class:
            return f"{name} is a {type(norm).__name__}"
        if "forward" in norm.__dict__:
            return f"{name} has a patched forward"
        return f"{name} has a hook" if has_hooks(norm) else None

    def form(self, norm: Any, dtype: torch.dtype) -> Form:
        """How the norm treats an input of this dtype."""
        result = torch.promote_types(dtype, norm.weight.dtype) if self.plan.norm_widens else dtype
        return Form(getattr(norm, self.plan.epsilon), self.plan.norm_offset, result)

    def form_before(self, norm: Any, x: torch.Tensor, residual: torch.Tensor | None, feeds_matmuls: bool) -> Form:
        """How the norm treats `x` plus `residual`. If only matmuls read the result, it has their dtype."""
        form = self.form(norm, x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
        if feeds_matmuls and form.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            return form._replace(dtype=matmul_dtype(x))
        return form

    def normalize(self, norm: Any, x: torch.Tensor) -> torch.Tensor:
        # Only a call makes FSDP gather a weight that it has not gathered yet.
        return normalize(x, norm.weight, self.form(norm, x.dtype)) if type(norm.weight) in PLAIN_TYPES else norm(x)


class OfFamily(PickledPlain):
    """A mixin for one of transformers' modules."""

    _family: Family

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_family"}
