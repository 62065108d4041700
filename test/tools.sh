#!/bin/sh
# Installs those of the named programs that are not on PATH into a folder, from
# conda-forge, for what Debian lacks or has too old.
#
# Usage: tools.sh FOLDER PROGRAM...
set -eu

folder=$1
shift

# conda-forge has no promtool. Before Debian 13 it comes with the server, which an
# installation would start.
unpack_promtool() (
	echo "Unpacking promtool"
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	cd "$scratch"
	apt-get -qq download promtool 2>/dev/null || apt-get -qq -o APT::Sandbox::User=root download prometheus
	dpkg-deb --extract ./*.deb .
	install -D usr/bin/promtool "$folder/bin/promtool"
)

packages='' promtool=''
for program; do
	if ! command -v "$program" >/dev/null; then
		case $program in
		promtool) promtool=wanted ;;
		helm) packages="$packages kubernetes-helm" ;;
		kube-apiserver) packages="$packages kubernetes-server" ;;
		kubectl) packages="$packages kubernetes-client" ;;
		weed) packages="$packages seaweedfs" ;;
		*) packages="$packages $program" ;;
		esac
	fi
done
if [ -n "$packages" ]; then
	if ! command -v micromamba >/dev/null; then
		echo "kiln: put$packages on PATH, or install micromamba and this will do it" >&2
		exit 1
	fi
	verb=create
	[ ! -d "$folder/conda-meta" ] || verb=install
	echo "Installing$packages"
	# shellcheck disable=SC2086 # a list of words
	micromamba "$verb" --quiet --yes --prefix "$folder" --channel conda-forge $packages
fi
# This comes last, since micromamba makes no environment in a folder that has files.
[ -z "$promtool" ] || unpack_promtool
