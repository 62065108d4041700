#!/bin/sh
# Installs the outside clients and judges of the tests into a folder, with a Python and a Node.js
# of their own, so that the lab can be given all of it: the E2B SDKs and CLI, two models' clients,
# two clouds' clients, moto, verifiers of tokens and webhooks, an OpenID provider, and Puppeteer.
#
# Usage: install.sh FOLDER
set -eu

folder=$1
here=$(dirname "$0")
recipe=$(cat "$0" "$here/requirements.txt" "$here/package.json" | sha256sum)
[ "$(cat "$folder/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

if ! command -v micromamba >/dev/null; then
	echo "kiln: install micromamba, which fetches the Python and the Node.js for E2B's SDKs" >&2
	exit 1
fi
echo "Installing the E2B SDKs"
rm -rf "$folder"
micromamba create --quiet --yes --prefix "$folder" --channel conda-forge python=3.12 pip nodejs=24
"$folder/bin/python" -m pip install --quiet --requirement "$here/requirements.txt"
cp "$here/package.json" "$folder"
PATH=$folder/bin:$PATH npm install --prefix "$folder" --silent --ignore-scripts --no-audit --no-fund
echo "$recipe" >"$folder/recipe"
