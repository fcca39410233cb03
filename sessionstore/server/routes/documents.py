"""Turn a file into a document, so that a client can send its text, and show it."""

from typing import Any

from fastapi import APIRouter

from sessionstore.conversation import documents
from sessionstore.server.bodies import Body, Json, checked
from sessionstore.server.services import User

router = APIRouter(prefix="/v1")


class File(Body):
    filename: str = ""
    file_data: str


@router.post("/documents")
def read_document(_: User, body: Json) -> dict[str, Any]:
    """Nothing is stored."""
    file = checked(body, File)
    return documents.of_base64(file.filename, file.file_data).to_json()
