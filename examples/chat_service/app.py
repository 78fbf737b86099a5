"""The HTTP interface. It has no sign-in: a real service would take the shop from its own."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, StrictBool, StringConstraints

from llmclient import Assistant, LlmClient, MemoryState, to_sse, tool

from .conversations import Conversation, Conversations
from .demo import demo_client
from .shops import check_stock, open_shops, place_order

MOST_MESSAGES = 200


class Message(BaseModel, extra="forbid"):
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)]


class EventResponse(StreamingResponse):
    """Closes `cleanup` when the response is over, whether it was sent whole or the browser left."""

    def __init__(self, events: AsyncIterator[bytes], cleanup: AsyncExitStack) -> None:
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._cleanup = cleanup

    async def __call__(self, *asgi: Any) -> None:
        async with self._cleanup:
            await super().__call__(*asgi)


def create_app(client: LlmClient) -> FastAPI:
    tools = (check_stock, tool(place_order, approval=True))
    assistant = Assistant(client, system="Be brief, and write plain text.", tools=tools, max_turns=40)
    shops, conversations = open_shops(), Conversations()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(title="Shop chat", lifespan=lifespan)

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own reply echoes the input, and fails on half an emoji.
        return JSONResponse({"detail": "That message cannot be sent."}, 422)

    async def take_turn(shop_id: str, id: str, cleanup: AsyncExitStack) -> Conversation:
        if (conversation := conversations.find(shop_id, id)) is None:
            raise HTTPException(404, "That conversation has ended. A message starts another.")
        await cleanup.enter_async_context(conversation.turn)
        return conversation

    def answer(
        conversation: Conversation, decisions: dict[str, bool], cleanup: AsyncExitStack
    ) -> EventResponse:
        # Not entered here: a handler is not told when the browser leaves, and a response is.
        stream = assistant.reply_stream(
            conversation.history,
            tenant=conversation.customer.shop.tenant,
            deps=conversation.customer,
            decisions=decisions,
            max_tokens=2000,
            on_interrupt="restart",
        )
        events = to_sse(stream)
        cleanup.callback(lambda: conversation.keep(stream.partial))
        cleanup.push_async_callback(events.aclose)  # The last in runs first.
        return EventResponse(events, cleanup.pop_all())

    @app.get("/api/shops")
    async def list_shops() -> list[dict[str, object]]:
        return [{"id": shop.id, "name": shop.name, "products": list(shop.stock)} for shop in shops.values()]

    @app.post("/api/shops/{shop_id}/conversations")
    async def start(shop_id: str) -> dict[str, str]:
        if shop_id not in shops:
            raise HTTPException(404, "There is no such shop.")
        return {"id": conversations.start(shops[shop_id])}

    @app.get("/api/shops/{shop_id}/conversations/{id}")
    async def read(shop_id: str, id: str) -> JSONResponse:
        async with AsyncExitStack() as cleanup:
            # Waiting for the turn lets a reply that has just lost its browser store what it did.
            conversation = await take_turn(shop_id, id, cleanup)
            return JSONResponse(list(conversation.transcript()), headers={"cache-control": "no-store"})

    @app.post("/api/shops/{shop_id}/conversations/{id}/messages")
    async def say(shop_id: str, id: str, message: Message) -> EventResponse:
        async with AsyncExitStack() as cleanup:
            conversation = await take_turn(shop_id, id, cleanup)
            if len(conversation.history) >= MOST_MESSAGES:
                raise HTTPException(409, "This conversation is full. Please start a new chat.")
            conversation.say(message.text)
            return answer(conversation, {}, cleanup)

    @app.post("/api/shops/{shop_id}/conversations/{id}/decisions")
    async def decide(
        shop_id: str, id: str, decisions: Annotated[dict[str, StrictBool], Body(min_length=1)]
    ) -> EventResponse:
        async with AsyncExitStack() as cleanup:
            conversation = await take_turn(shop_id, id, cleanup)
            if not decisions.keys() <= conversation.waiting:
                raise HTTPException(409, "That has been decided already.")
            return answer(conversation, decisions, cleanup)

    @app.post("/api/shops/{shop_id}/conversations/{id}/retry")
    async def retry(shop_id: str, id: str) -> EventResponse:
        async with AsyncExitStack() as cleanup:
            conversation = await take_turn(shop_id, id, cleanup)
            if conversation.unfinished is None:
                raise HTTPException(409, "That has been answered already.")
            return answer(conversation, {}, cleanup)

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
    return app


def make_client() -> LlmClient:
    if not os.environ.get("LLMCLIENT_PROVIDERS", "").strip():
        return demo_client()
    if any(name.startswith("LLMCLIENT_STATE") and value.strip() for name, value in os.environ.items()):
        return LlmClient.from_env()
    # Like the conversations, the shops' budgets then last only as long as this process.
    return LlmClient.from_env(state=MemoryState())


app = create_app(make_client())
