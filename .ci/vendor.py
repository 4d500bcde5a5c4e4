"""Copy the page's libraries, unchanged and with their licences, from npm into frontends/web/page/vendor/.

To update one, change its version in frontends/web/page/vendor/package.json and run this. With --check it only compares.
"""

import filecmp
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VENDOR = Path(__file__).resolve().parents[1] / "frontends/web/page/vendor"
FILES = {
    "dompurify": ["dist/purify.es.mjs"],
    "htm": ["dist/htm.mjs"],
    "markdown-it": ["dist/browser/markdown-it.esm.min.mjs"],
    "preact": ["dist/preact.mjs", "hooks/dist/hooks.mjs"],
    # These are built into markdown-it's file, so only their licences are copied.
    **{name: [] for name in ("entities", "linkify-it", "mdurl", "punycode.js", "uc.micro")},
}

with tempfile.TemporaryDirectory() as folder:
    shutil.copy(VENDOR / "package.json", folder)
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--loglevel=error"], cwd=folder, check=True)
    for name, files in FILES.items():
        package = Path(folder, "node_modules", name)
        for source in [*(package / file for file in files), *package.glob("LICENSE*")]:
            copy = VENDOR / name / source.name
            if "--check" not in sys.argv:
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy)
            elif not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
                sys.exit(f"{copy} is not its package's file. Run: python .ci/vendor.py")
