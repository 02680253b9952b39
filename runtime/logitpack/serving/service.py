"""What every route needs: the model, its text, and a place in the queue."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Depends, Request

from logitpack.arrays import Ids
from logitpack.model import Model
from logitpack.serving import bodies
from logitpack.serving.limits import Limits, Refusal, sized_work
from logitpack.serving.order import Order
from logitpack.serving.stepper import Stepper
from logitpack.serving.text import Text, size_of


class Service:
    def __init__(self, model: Model, limits: Limits, stepper: Stepper) -> None:
        self.model, self.limits, self.stepper = model, limits, stepper
        self.frontend, self.info, self.text = model._frontend, model.info, Text(model)
        self.queued = 0  # prompts of unanswered requests

    async def read(self, request: Request, form: type[bodies.B]) -> bodies.B:
        return await bodies.read(request, form, self.limits.body_mib)

    async def admit(
        self,
        request: Request,
        prompts: Sequence[Any],
        samples: int = 1,
        truncate: bool = False,
        encode: Callable[[Sequence[Any], bool], list[Ids]] | None = None,
    ) -> tuple[Order, list[Ids]]:
        """Hold places in the queue until the request ends, and tokenise its prompts."""
        count, most = len(prompts) * samples, min(self.limits.prompts, self.limits.queue)
        if count > most:
            raise Refusal(
                413,
                f"the request has {count} prompts, counting each sample, but the limit is {most}; "
                "send fewer at once, or serve with "
                f"--max-prompts {max(count, self.limits.prompts)} "
                f"and --max-queue {max(count, self.limits.queue)}",
                "prompt",
            )
        if self.queued + count > self.limits.queue:
            raise Refusal(
                429,
                f"{self.queued} prompts are waiting, and the limit is {self.limits.queue}; "
                f"try again later, or serve with --max-queue {self.queued + count} or more",
            )
        self.queued += count
        request.state.cleanup.callback(self._release, count)
        order, size = Order(request, self.stepper), sum(map(size_of, prompts))
        return order, await sized_work(
            size, lambda: (encode or self.text.encode)(prompts, truncate)
        )

    def require_decoder_only(self, feature: str) -> None:
        if self.model.is_encoder_decoder:
            raise Refusal(
                400, f"{feature} needs a model without an encoder; this one generates only"
            )

    def _release(self, count: int) -> None:
        self.queued -= count


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Serving = Annotated[Service, Depends(_service)]
