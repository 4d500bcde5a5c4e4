"""Write docs/schemas and the tables of docs/settings.md from the models, or with --check see that they are current."""

import json
import re
import sys
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from dawam import Answer, Item, Settings, Status
from dawam.config import DECLARATIONS
from dawam.session.inputs.inbox import INPUT
from dawam.session.signals import Reply
from dawam.session.status import Ending

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {"settings": Settings, "answer": Answer, "status": Status, "result": Ending, "item": Item, "reply": Reply}


class Output(GenerateJsonSchema):
    """What Dawam writes may gain fields, so its schemas allow more than they name."""

    def model_schema(self, schema):
        described = super().model_schema(schema)
        described.pop("additionalProperties", None)
        return described


def schema(name, adapter):
    generator = GenerateJsonSchema if name in ("input", "settings") else Output
    described = {"$schema": generator.schema_dialect, **adapter.json_schema(schema_generator=generator)}
    return json.dumps(described, indent=1) + "\n"


def table(*, of_session):
    rows = [["Setting", "Flag", "Variable", "Default", "Meaning"], ["---"] * 5]
    for one in DECLARATIONS:
        if one.of_session == of_session:
            names = [f"`{text}`" if text else "" for text in (one.name, one.flag, one.variable, one.default)]
            rows.append([*names, one.field.description.replace("|", "\\|")])
    return "".join("|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n" for row in rows)


def with_tables(page):
    for owner in ("session", "process"):
        start, end = f"<!-- {owner} settings: written by .ci/schemas.py -->\n", f"<!-- end of {owner} settings -->"
        before, _, after = re.split(f"{re.escape(start)}|{re.escape(end)}", page)
        page = f"{before}{start}\n{table(of_session=owner == 'session')}\n{end}{after}"
    return page


adapters = {"input": INPUT} | {name: TypeAdapter(model) for name, model in MODELS.items()}
files = {DOCS / "schemas" / f"{name}.json": schema(name, adapter) for name, adapter in adapters.items()}
files[DOCS / "settings.md"] = with_tables((DOCS / "settings.md").read_text())
stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
if "--check" not in sys.argv:
    for path in stale:
        path.write_text(files[path])
elif stale:
    sys.exit(f"docs is out of date ({', '.join(path.name for path in stale)}). Run: python .ci/schemas.py")
