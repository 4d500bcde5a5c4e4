"""Write docs/schemas from the models, or with --check see that it is current."""

import json
import sys
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from dawam import Answer, Item, Settings, Status
from dawam.session.inbox import INPUT
from dawam.session.status import Ending

FOLDER = Path(__file__).parents[1] / "docs" / "schemas"
MODELS = {"settings": Settings, "answer": Answer, "status": Status, "result": Ending, "item": Item}


class Output(GenerateJsonSchema):
    """What Dawam writes may gain fields, so its schemas allow more than they name."""

    def model_schema(self, schema):
        described = super().model_schema(schema)
        described.pop("additionalProperties", None)
        return described


stale = []
for name, adapter in ({"input": INPUT} | {name: TypeAdapter(model) for name, model in MODELS.items()}).items():
    generator = GenerateJsonSchema if name in ("input", "settings") else Output
    schema = {"$schema": generator.schema_dialect, **adapter.json_schema(schema_generator=generator)}
    path, text = FOLDER / f"{name}.json", json.dumps(schema, indent=1) + "\n"
    if "--check" not in sys.argv:
        path.write_text(text)
    elif not path.exists() or path.read_text() != text:
        stale.append(path.name)
if stale:
    sys.exit(f"docs/schemas is out of date ({', '.join(stale)}). Run: python .ci/schemas.py")
