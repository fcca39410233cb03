"""Turn a file into a document, so that a client can send its text, and show it."""

import asyncio
from typing import Any

from fastapi import APIRouter

from sessionstore.conversation import documents
from sessionstore.server.bodies import Body, Json, checked
from sessionstore.server.services import Served, User

router = APIRouter(prefix="/v1")


class File(Body):
    filename: str = ""
    file_data: str


@router.post("/documents")
async def read_document(services: Served, user: User, body: Json) -> dict[str, Any]:
    """Nothing is stored. A user's files wait for one another without a thread, under a name that no session has."""
    file = checked(body, File)
    async with services.dispatcher.session_lock(user, ""):
        return (await asyncio.to_thread(documents.of_base64, file.filename, file.file_data)).to_json()
