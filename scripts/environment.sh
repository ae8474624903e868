# Sourced by the other scripts: enters the project's folder and its virtual environment, which it makes if need be.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
source .venv/bin/activate
export PYO3_PYTHON="$VIRTUAL_ENV/bin/python"
# Dependency groups need pip 25.1.
python -m pip install --quiet 'pip>=25.1'
