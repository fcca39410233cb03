"""Move sessions in and out as files: Kestrel's, Colibrì's, and our own."""

from sessionstore.formats.exporting import Exported, Format, export_session
from sessionstore.formats.importing import Imported, import_session
from sessionstore.formats.inspecting import Inspection, inspect_file

__all__ = ["Exported", "Format", "Imported", "Inspection", "export_session", "import_session", "inspect_file"]
