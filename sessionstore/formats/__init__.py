"""Move sessions in and out as files: Kestrel's, Colibrì's, our own, and other programs' chats."""

from sessionstore.formats.chat_importing import ImportedChats, import_chats
from sessionstore.formats.exporting import Exported, Format, export_session
from sessionstore.formats.importing import Imported, import_session
from sessionstore.formats.inspecting import Inspection, inspect_file

__all__ = [
    "Exported",
    "Format",
    "Imported",
    "ImportedChats",
    "Inspection",
    "export_session",
    "import_chats",
    "import_session",
    "inspect_file",
]
