"""A program that writes the text of the PDF on its stdin, or exits with the cause.

A small PDF can unpack to gigabytes, so this runs in a process of its own, with bounded memory.
"""

import contextlib
import resource
import sys

MAX_MEMORY_BYTES = 256 * 2**20
MAX_PAGES = 10_000
REFUSED = 3
_STAMP_CHARS = 32  # A scanner may print its name, or a page's number, over the picture.


def text_of(data: bytes, most_chars: int) -> str:
    import pypdfium2
    from pypdfium2.raw import FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY, FPDF_PAGEOBJ_IMAGE, FPDF_GetLastError

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError:
        is_locked = FPDF_GetLastError() in (FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY)
        raise ValueError(
            "is encrypted; save a copy without its password" if is_locked else "is a damaged PDF"
        ) from None
    if len(document) > MAX_PAGES:
        raise ValueError(f"has more than the limit of {MAX_PAGES:,} pages")
    pages, chars, has_text = [], 0, False
    for number in range(len(document)):
        with contextlib.closing(document[number]) as page:
            # The library marks a hyphen at which a word was broken across lines.
            text = page.get_textpage().get_text_bounded().replace("\x02", "").replace("\ufffe", "").strip()
            if len(text) < _STAMP_CHARS and next(page.get_objects([FPDF_PAGEOBJ_IMAGE]), None):
                text = f"[Page {number + 1} is a picture, which was not read.]\n{text}".strip()
            else:
                has_text |= bool(text)
        pages.append(text)
        if (chars := chars + len(text)) > most_chars:
            raise ValueError(f"has more than the limit of {most_chars:,} characters")
    if not has_text:
        raise ValueError("has no text, as a scanned one has none; run it through OCR first")
    return "\n\n".join(filter(None, pages))


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        sys.stdout.buffer.write(text_of(sys.stdin.buffer.read(), int(sys.argv[1])).encode(errors="replace"))
    except ValueError as refusal:
        print(refusal)
        sys.exit(REFUSED)
