"""Request bodies that are read whole, and what all their models share."""

from collections.abc import AsyncIterable
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.types import Message, Receive

from agentenv.errors import TooLarge
from agentenv.server.http.errors import invalid_input

M = TypeVar("M", bound=BaseModel)


class Body(BaseModel):
    """The base of all request models, whose fields are in camel case on the wire."""

    # A length limit also makes pydantic refuse text that is not valid Unicode.
    model_config = ConfigDict(alias_generator=to_camel, str_max_length=64 << 20)


class StrictBody(Body):
    """A request of the control plane, which refuses by name any field that it lacks."""

    model_config = ConfigDict(extra="forbid", strict=True)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("cannot hold a NUL character")
    return text


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("a variable's name cannot be empty or hold '='")
    return name


Text = Annotated[str, AfterValidator(_without_nul)]
Environment = dict[Annotated[Text, AfterValidator(_variable_name)], Text]


async def read_whole(content: AsyncIterable[bytes], limit: int) -> bytes:
    """Read a stream to its end, or raise TooLarge once it passes the limit."""
    body = bytearray()
    async for piece in content:
        body += piece
        if len(body) > limit:
            raise TooLarge(f"the request's body is over the limit of {limit} bytes")
    return bytes(body)


def parse(model: type[M], body: bytes) -> M:
    """Validate JSON against a model. An empty body counts as an empty object."""
    try:
        return model.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise invalid_input(error.errors()) from None


def replaying(body: bytes, receive: Receive) -> Receive:
    """Wrap `receive` to give out again a body that has already been read."""
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
