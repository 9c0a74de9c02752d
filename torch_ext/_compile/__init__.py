"""The ``torch_ext`` backend of ``torch.compile``: Inductor, with our blocks and products."""

from collections.abc import Sequence
from typing import Any

import torch


class _Backend:
    __name__ = "torch_ext"

    def __call__(
        self,
        graph: "torch.fx.GraphModule",
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **naming: str,
    ) -> Any:
        """``naming`` is the ``name`` of ``torch.compile``, in versions that have one."""
        # Imported late, since Inductor itself imports the module that registers this backend.
        from torch._inductor import config

        from torch_ext._compile.lowering import LoweringPass
        from torch_ext._match.rewriting import fuse_blocks

        inductor = torch._TorchCompileInductorWrapper(mode, options, None, **naming)
        with config.patch(inductor.config):
            fuse_blocks(graph)
        # After this stage Inductor splits addmm apart.
        stage = "post_grad_custom_pre_pass"
        inductor.config[stage] = LoweringPass(inductor.config.get(stage, getattr(config, stage)))
        return inductor(graph, inputs)

    def reset(self) -> None:
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = _Backend()
