"""The documents and images that go with a question, and the message that they make together."""

import base64
from dataclasses import dataclass, field

from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.server.apis.chat import image_part
from tightfit.server.pictures import LARGEST_PICTURE
from tightfit.templates.content import Json, joined, labelled, user
from tightfit.text import read_text
from tightfit.units import format_size


@dataclass
class Attachments:
    documents: list[tuple[str, str]] = field(default_factory=list)  # each one's name and text
    images: list[Json] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.documents or self.images)

    def add_text(self, name: str, text: str) -> None:
        if not text.strip():
            raise BadInput(f"{name} is empty. Check it, or leave it out.")
        self.documents.append((name, text.strip("\n")))

    def add_file(self, name: str) -> None:
        self.add_text(name, read_text(expand_user(name)))

    def add_image(self, name: str) -> None:
        try:
            with expand_user(name).open("rb") as file:
                data = file.read(LARGEST_PICTURE + 1)
        except OSError as error:
            raise BadInput(f"Cannot read {name}: {error.strerror}. Check the path.") from error
        if not 0 < len(data) <= LARGEST_PICTURE:
            most = format_size(LARGEST_PICTURE)
            raise BadInput(f"{name} is empty or larger than {most}. Give a smaller image.")
        # The engine looks at the bytes, not at the type.
        self.images.append(image_part(f"data:image/*;base64,{base64.b64encode(data).decode()}"))

    def before(self, question: str) -> Json:
        """Return a message that ends with the question, so that another can reuse all the rest."""
        are_several = len(self.documents) > 1
        texts = [labelled(name, text) if are_several else text for name, text in self.documents]
        return user(joined(joined(*texts), self.images, question))
