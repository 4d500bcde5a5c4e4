"""Write docs/schemas from the models, or with --check see that it is current."""

import json
import sys
from pathlib import Path

from pydantic import TypeAdapter

from dawam import Answer, Item, Settings, Status
from dawam.session.inbox import INPUT
from dawam.session.status import Ending

FOLDER = Path(__file__).parents[1] / "docs" / "schemas"
MODELS = {"settings": Settings, "answer": Answer, "status": Status, "result": Ending, "item": Item}

stale = []
for name, adapter in ({"input": INPUT} | {name: TypeAdapter(model) for name, model in MODELS.items()}).items():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **adapter.json_schema()}
    path, text = FOLDER / f"{name}.json", json.dumps(schema, indent=1) + "\n"
    if "--check" not in sys.argv:
        path.write_text(text)
    elif not path.exists() or path.read_text() != text:
        stale.append(path.name)
if stale:
    sys.exit(f"docs/schemas is out of date ({', '.join(stale)}). Run: python .ci/schemas.py")
