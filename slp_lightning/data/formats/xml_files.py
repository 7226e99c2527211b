"""Small XML files, parsed without expanding entities."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from slp_lightning.data.formats.text_files import read_bytes
from slp_lightning.errors import InputError


def read_xml(path: Path) -> Element:
    """The root element."""
    # Editors leave blank lines above the declaration, which XML forbids.
    content = read_bytes(path).lstrip()
    try:
        root: Element = ElementTree.fromstring(content)
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which are not expanded. Remove them.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} cannot be read as XML: {error}. Correct it, or copy it again.") from None
    return root
